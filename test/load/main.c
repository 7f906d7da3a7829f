/* A one-thread load generator. It overwrites namespace 1, and prints one line of JSON. */
#include "host.h"

#include "util/clock.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#define USAGE                                                                                                \
	"usage: load -p PORT [-a ADDRESS] [-n SUBNQN] [-H HOSTNQN] [-c CONNECTIONS] [-q DEPTH] [-s BYTES]\n" \
	"  [-r READ_PERCENT] [-t SECONDS] [-i IDLE_CONNECTIONS] [-g (digests)] [-V (verify)] [-y (sleep "    \
	"when idle)]\n"                                                                                      \
	"It prints \"ready\" on stderr when connected. SIGTERM ends the run early."
#define QUEUES_PER_CONTROLLER 127
#define IDLE_DEPTH 127
#define BUCKET (USEC / 10)
#define BUCKETS (1U << 20)
#define DRAIN_TIME (20 * SEC)

/* To verify, each command slot keeps to extents of its own, so that nothing in flight overlaps. */
struct slot {
	uint8_t *data;
	uint64_t number, extent, started_at;
	bool reading;
};

static struct {
	unsigned connections, depth, size, read_percent, idle;
	double seconds;
	bool verify, yields;
} load = { .connections = 3, .depth = 32, .size = 4096, .read_percent = 100, .seconds = 3 };

static struct controller controller;
static uint64_t extents, now, done, verified, total_time, outstanding, longest, random_state = 1;
static uint32_t *versions, histogram[BUCKETS];
static volatile sig_atomic_t stopping;

static uint64_t mix(uint64_t *state)
{
	*state = *state * 6364136223846793005ULL + 1442695040888963407ULL;
	return *state ^ *state >> 29;
}

static void write_pattern(uint8_t *data, uint64_t extent)
{
	uint64_t state = extent << 32 | versions[extent];

	for (unsigned at = 0; at < load.size; at += sizeof(state))
		memcpy(data + at, &(uint64_t){ mix(&state) }, sizeof(state));
}

static void check_pattern(const struct slot *slot)
{
	uint64_t state = slot->extent << 32 | versions[slot->extent];

	for (unsigned at = 0; at < load.size; at += sizeof(state))
		if (memcmp(slot->data + at, &(uint64_t){ mix(&state) }, sizeof(state)) != 0)
			die("wrong data at byte %" PRIu64, slot->extent * load.size + at);
	verified++;
}

static void start(struct queue *queue, uint16_t cid)
{
	struct slot *slot = (struct slot *)queue->context + cid;
	uint64_t slots = (uint64_t)load.connections * load.depth, blocks = load.size / controller.block_size;
	struct nvl_sqe sqe = { .cid = cid, .nsid = 1 };

	slot->extent = load.verify ? mix(&random_state) % (extents / slots) * slots + slot->number
				   : mix(&random_state) % extents;
	slot->reading =
		mix(&random_state) % 100 < load.read_percent && (!load.verify || versions[slot->extent]);
	slot->started_at = now;
	if (load.verify && !slot->reading) {
		versions[slot->extent]++;
		write_pattern(slot->data, slot->extent);
	}
	sqe.opcode = slot->reading ? NVL_OPC_READ : NVL_OPC_WRITE;
	sqe.rw.slba = slot->extent * blocks;
	sqe.rw.nlb = (uint16_t)(blocks - 1);
	queue_submit(queue, sqe, slot->data, load.size, !slot->reading);
	outstanding++;
}

static void completed(struct queue *queue, uint16_t cid)
{
	const struct slot *slot = (struct slot *)queue->context + cid;

	if (load.verify && slot->reading)
		check_pattern(slot);
	outstanding--;
	longest = NVL_MAX(longest, now - slot->started_at);
	if (stopping)
		return;
	done++;
	total_time += now - slot->started_at;
	histogram[NVL_MIN((now - slot->started_at) / BUCKET, BUCKETS - 1)]++;
	start(queue, cid);
}

static struct queue *add_queue(const struct host_options *options, unsigned depth)
{
	if (!controller.admin || controller.queues == QUEUES_PER_CONTROLLER)
		open_controller(options, &controller);
	return open_io_queue(options, &controller, depth);
}

static void give_slots(struct queue *queue, unsigned index)
{
	static uint8_t *unread; /* without verification all commands share one buffer, which stays cached */
	struct slot *slots = calloc(load.depth, sizeof(*slots));

	unread = unread ? unread : calloc(1, load.size);
	for (unsigned cid = 0; slots && cid < load.depth; cid++) {
		slots[cid].number = (uint64_t)index * load.depth + cid;
		slots[cid].data = load.verify ? malloc(load.size) : unread;
		if (!slots[cid].data)
			die("out of memory");
	}
	queue->context = slots;
	queue->completed = completed;
}

static void push(int epoll_fd, struct queue *queue)
{
	bool was_blocked = queue->blocked;

	queue->blocked = !queue_send(queue);
	if (queue->blocked != was_blocked)
		epoll_ctl(epoll_fd, EPOLL_CTL_MOD, queue->fd,
			  &(struct epoll_event){ EPOLLIN | (queue->blocked ? EPOLLOUT : 0), { queue } });
}

/* Returns the time for which it counted. */
static uint64_t run(struct queue **queues)
{
	int epoll_fd = epoll_create1(0);
	uint64_t began = now = nvl_clock_now(), ended = began;

	for (unsigned i = 0; queues[i]; i++) {
		epoll_ctl(epoll_fd, EPOLL_CTL_ADD, queues[i]->fd,
			  &(struct epoll_event){ EPOLLIN, { queues[i] } });
		for (unsigned cid = 0; cid < load.depth; cid++)
			start(queues[i], (uint16_t)cid);
		push(epoll_fd, queues[i]);
	}
	while (outstanding) {
		struct epoll_event events[64];
		int count = epoll_wait(epoll_fd, events, NVL_COUNT(events), load.yields ? 100 : 0);

		for (int i = 0; i < count; i++) {
			now = nvl_clock_now();
			queue_receive(events[i].data.ptr);
			push(epoll_fd, events[i].data.ptr);
		}
		now = nvl_clock_now();
		ended = stopping ? ended : now;
		if ((double)(now - began) >= load.seconds * SEC)
			stopping = true;
		if (now > ended + DRAIN_TIME)
			die("%" PRIu64 " commands never completed", outstanding);
	}
	return ended - began;
}

static double percentile(double fraction)
{
	uint64_t seen = 0;
	unsigned bucket = 0;

	while (bucket < BUCKETS - 1 && (double)(seen += histogram[bucket]) < (double)done * fraction)
		bucket++;
	return (double)(bucket * BUCKET) / USEC;
}

static void stop(NVL_UNUSED int signal)
{
	stopping = true;
}

static void parse(int argc, char **argv, struct host_options *options)
{
	const char *address = "127.0.0.1", *port = "", *letters = "cqsri";
	unsigned *numbers[] = { &load.connections, &load.depth, &load.size, &load.read_percent, &load.idle };
	struct nvl_error err;

	for (int letter; (letter = getopt(argc, argv, "a:p:n:H:c:q:s:r:i:t:gVy")) != -1;) {
		if (strchr(letters, letter))
			*numbers[strchr(letters, letter) - letters] = (unsigned)strtoul(optarg, NULL, 10);
		else if (letter == 'a' || letter == 'p')
			*(letter == 'a' ? &address : &port) = optarg;
		else if (letter == 'n' || letter == 'H')
			*(letter == 'n' ? &options->subnqn : &options->hostnqn) = optarg;
		else if (letter == 'V' || letter == 'y')
			*(letter == 'V' ? &load.verify : &load.yields) = true;
		else if (letter == 't')
			load.seconds = strtod(optarg, NULL);
		else if (letter == 'g')
			options->digests = NVL_PDU_HDGST | NVL_PDU_DDGST;
		else
			die("%s", USAGE);
	}
	if (!load.connections || !load.depth || !load.size || !*port)
		die("%s", USAGE);
	if (nvl_endpoint_resolve(&options->target, AF_UNSPEC, address, port, &err))
		die("%s", err.message);
}

int main(int argc, char **argv)
{
	struct host_options options = { .subnqn = "nqn.2016-06.io.spdk:cnode1",
					.hostnqn = "nqn.2026-01.org.example:load" };
	struct rlimit limit;

	parse(argc, argv, &options);
	getrlimit(RLIMIT_NOFILE, &limit);
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max });
	signal(SIGTERM, stop);

	struct queue **queues = calloc(load.connections + 1, sizeof(struct queue *));

	for (unsigned i = 0; queues && i < load.connections; i++)
		give_slots(queues[i] = add_queue(&options, load.depth), i);
	for (unsigned i = 0; i < load.idle; i++)
		add_queue(&options, IDLE_DEPTH);
	extents = controller.blocks * controller.block_size / load.size;
	versions = calloc(load.verify ? extents : 1, sizeof(*versions));
	if (!queues || !versions || load.size % controller.block_size ||
	    extents < (uint64_t)load.connections * load.depth)
		die("the size must be whole blocks, and the disk must hold one I/O for each command");
	fputs("ready\n", stderr);

	double seconds = (double)(run(queues) + 1) / SEC;

	printf("{\"ios\": %" PRIu64 ", \"verified\": %" PRIu64
	       ", \"iops\": %.0f, \"mean_us\": %.1f, \"p50_us\": %.1f, "
	       "\"p99_us\": %.1f, \"p9999_us\": %.1f, \"max_us\": %.1f}\n",
	       done, verified, (double)done / seconds, (double)total_time / USEC / (double)NVL_MAX(done, 1),
	       percentile(0.5), percentile(0.99), percentile(0.9999), (double)longest / USEC);
	fflush(stdout);
	_Exit(EXIT_SUCCESS); /* the connections and their memory end with the process */
}
