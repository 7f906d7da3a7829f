/* Real uring sockets, with the test taking the reactor's turns. */
#include "unit.h"

#include "reactor/loop.h"
#include "sock/group.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define STREAMS 2
#define BURST_MAX 40000
#define LIGHT_BURST 8000

struct stream {
	struct nvl_sock sock;
	int peer;
	size_t written, received, misplaced;
	unsigned writes_mid_turn;
};

static struct nvl_reactors reactors;
static struct nvl_sock_layer layer;
static struct stream streams[STREAMS];

static uint8_t byte_at(size_t position)
{
	return (uint8_t)(position % 251);
}

static void write_burst(struct stream *stream, size_t len)
{
	static uint8_t bytes[BURST_MAX];

	for (size_t i = 0; i < len; i++)
		bytes[i] = byte_at(stream->written + i);

	ssize_t written = write(stream->peer, bytes, len);

	stream->written += (size_t)NVL_MAX(written, 0);
}

static void receive(struct nvl_sock *sock, const struct nvl_received *bytes)
{
	struct stream *stream = nvl_container_of(sock, struct stream, sock);

	for (size_t i = 0; i < bytes->len; i++)
		stream->misplaced += bytes->data[i] != byte_at(stream->received++);
	for (; stream->writes_mid_turn; stream->writes_mid_turn--)
		write_burst(stream, 1);
}

static void gather_nothing(NVL_UNUSED struct nvl_sock *sock, NVL_UNUSED struct nvl_gather *gather)
{
}

static void ignore_end(NVL_UNUSED struct nvl_sock *sock, NVL_UNUSED int error)
{
}

static const struct nvl_sock_handler handler = { .receive = receive,
						 .gather = gather_nothing,
						 .ended = ignore_end };

static bool set_up(void)
{
	static struct nvl_cores cores = { .count = 1 };
	struct nvl_sock_config config;

	CPU_SET(0, &cores.core[0].cpus);
	CU_ASSERT_FATAL(!nvl_reactors_create(&reactors, &cores, NULL));
	nvl_sock_config_init(&config);
	config.default_kind = NVL_SOCK_URING;
	nvl_sock_layer_init(&layer, &reactors, &config, &cores.core[0].cpus);
	for (unsigned i = 0; i < STREAMS; i++) {
		int fds[2];

		CU_ASSERT_FATAL(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds));
		streams[i] = (struct stream){ .peer = fds[1] };
		nvl_sock_open_outgoing(&streams[i].sock, &layer, fds[0], NULL, &handler);
		nvl_sock_attach(&streams[i].sock, reactors.at[0]);
	}
	if (!streams[0].sock.ended)
		return true;
	puts("skipped: io_uring is forbidden here, or Linux is older than 6.0");
	CHECK(!getenv("CI"));
	return false;
}

static void tear_down(void)
{
	struct nvl_sock_group *group = layer.group[0][NVL_SOCK_URING];

	for (unsigned i = 0; i < STREAMS; i++) {
		nvl_sock_close(&streams[i].sock);
		close(streams[i].peer);
	}
	if (group)
		group->impl->destroy(group);
	free(group);
	nvl_reactors_destroy(&reactors);
}

/* Turns until the reactor would sleep and stay asleep. Returns how many descriptors it then watches. */
static unsigned settle(void)
{
	struct pollfd fds[NVL_WATCHED_MAX];
	unsigned count;

	do {
		while (nvl_reactor_turn(reactors.at[0]) != NVL_IDLE)
			continue;
		count = nvl_watch_sources(reactors.at[0], fds, NVL_WATCHED_MAX);
	} while (poll(fds, count, 0));
	return count;
}

static bool would_wake(void)
{
	struct pollfd fds[NVL_WATCHED_MAX];

	return poll(fds, nvl_watch_sources(reactors.at[0], fds, NVL_WATCHED_MAX), 0) != 0;
}

static void check_bursts(void)
{
	unsigned sleeps_with[3] = { 0 };

	for (unsigned phase = 0; phase < 60; phase++) {
		struct stream *stream = &streams[random_below(STREAMS)];

		for (unsigned left = random_below(200); left; left--) {
			if (!random_below(50))
				stream->sock.read_ahead = stream->sock.read_ahead ? 0 : 4096;
			write_burst(stream, 1 + random_below(random_below(8) ? 100 : BURST_MAX));
			if (random_below(4)) {
				nvl_reactor_turn(reactors.at[0]);
				continue;
			}
			sleeps_with[settle()]++;
			for (unsigned i = 0; i < STREAMS; i++)
				REQUIRE(streams[i].received == streams[i].written && !streams[i].misplaced);
			write_burst(stream, 1);
			REQUIRE(would_wake());
		}
	}
	CHECK(sleeps_with[1] && sleeps_with[2]);
}

TEST(input_keeps_its_order_and_wakes_the_reactor_as_a_socket_is_alone_or_not)
{
	if (set_up())
		check_bursts();
	tear_down();
}

/* Each small write takes a buffer of its own, so the ring holds some input while more waits in the socket. */
TEST(a_socket_that_becomes_alone_with_a_backlog_keeps_its_order)
{
	bool works = set_up();

	for (unsigned round = 0; works && round < 8; round++) {
		struct stream *stream = &streams[round % STREAMS];

		for (unsigned turn = 0; turn < 100; turn++) {
			stream->writes_mid_turn = round / STREAMS % 2 ? 300 : 0;
			for (unsigned n = 0; n < 40; n++)
				write_burst(stream, 1);
			nvl_reactor_turn(reactors.at[0]);
		}
		CHECK(settle() == 2 && stream->received == stream->written && !stream->misplaced);
	}
	tear_down();
}

/* Polls without a turn of the reactor, so that its clock stands still. */
static int left_in_socket_after_a_burst(struct stream *stream, size_t len)
{
	struct nvl_sock_group *group = stream->sock.group;
	int left = -1;

	write_burst(stream, 1);
	for (unsigned n = 0; n < 8; n++)
		group->impl->poll(group, false);
	write_burst(stream, len);
	ioctl(stream->sock.fd, FIONREAD, &left);
	return left;
}

TEST(in_a_gap_between_large_payloads_the_ring_does_not_read_ahead_of_the_turn)
{
	if (set_up()) {
		streams[0].sock.read_ahead = 4096;
		left_in_socket_after_a_burst(&streams[0], LIGHT_BURST);
		streams[0].sock.read_ahead = 0;
		CHECK(left_in_socket_after_a_burst(&streams[0], LIGHT_BURST) == LIGHT_BURST);
		reactors.at[0]->now += SEC;
		CHECK(left_in_socket_after_a_burst(&streams[0], LIGHT_BURST) == 0);
	}
	tear_down();
}

TEST(heavy_input_is_read_with_plain_calls_until_it_has_been_light_for_a_while)
{
	if (set_up()) {
		CHECK(left_in_socket_after_a_burst(&streams[0], BURST_MAX) == 0);
		for (unsigned n = 0; n < 10; n++)
			CHECK(left_in_socket_after_a_burst(&streams[0], BURST_MAX) == BURST_MAX);
		for (unsigned n = 0; n < 10; n++)
			left_in_socket_after_a_burst(&streams[0], LIGHT_BURST);
		CHECK(left_in_socket_after_a_burst(&streams[0], LIGHT_BURST) == 0);
		settle();
		CHECK(streams[0].received == streams[0].written && !streams[0].misplaced);
	}
	tear_down();
}

static void make_alone(struct stream *stream)
{
	for (unsigned n = 0; n < 200; n++, settle())
		write_burst(stream, 1);
	CHECK(settle() == 2);
}

TEST(a_gap_between_large_payloads_outlasts_being_alone)
{
	if (set_up()) {
		make_alone(&streams[0]);
		streams[0].sock.read_ahead = 4096;
		left_in_socket_after_a_burst(&streams[0], LIGHT_BURST);
		streams[0].sock.read_ahead = 0;
		write_burst(&streams[1], 1);
		CHECK(left_in_socket_after_a_burst(&streams[0], LIGHT_BURST) == LIGHT_BURST);
	}
	tear_down();
}

static void turn_until_idle(struct nvl_loop *loop)
{
	while (nvl_loop_turn(loop) == NVL_LOOP_BUSY)
		continue;
}

/* The duplicate stands for that of a child which the program has forked. */
TEST(a_lone_socket_that_is_closed_does_not_wake_the_loop_of_a_program)
{
	struct nvl_loop *loop = NULL;

	if (set_up()) {
		CU_ASSERT_FATAL(!nvl_loop_new(reactors.at[0], &loop, NULL));
		nvl_loop_enter(loop);
		make_alone(&streams[0]);
		turn_until_idle(loop);
		CHECK(loop->watched_count == 2);

		int duplicate = dup(streams[0].sock.fd);

		nvl_sock_close(&streams[0].sock);
		streams[0].sock.fd = -1;
		shutdown(streams[0].peer, SHUT_WR);
		turn_until_idle(loop);
		timerfd_settime(loop->timer_fd, 0, &(struct itimerspec){ 0 }, NULL);
		CHECK(epoll_wait(loop->epoll_fd, &(struct epoll_event){ 0 }, 1, 0) == 0);
		close(duplicate);
		reactors.at[0]->stopping = true;
		CHECK(nvl_loop_turn(loop) == NVL_LOOP_ENDED);
		nvl_loop_delete(loop);
	}
	tear_down();
}

TEST(a_lone_socket_that_hangs_up_ends_with_its_input_unread)
{
	if (set_up()) {
		make_alone(&streams[0]);
		write_burst(&streams[0], 1);
		shutdown(streams[0].peer, SHUT_WR);
		settle();
		CHECK(streams[0].sock.ended && streams[0].received == 200 && !streams[1].sock.ended);
	}
	tear_down();
}
