/* An embedder for test_embed_life.py. Each line of input is a command, and gets the line "RESULT MESSAGE".
 * Its main thread waits in epoll for that input and for the reactors that it has adopted. */
#include <errno.h>
#include <malloc.h>
#include <nvlane/log.h>
#include <nvlane/reactor.h>
#include <nvlane/target.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOOPS_MAX 4
#define HASTE 20
#define NANOSECONDS 1000000000

/* In own_dpdk.c, if that is linked. */
int run_dpdk_command(const char *word, struct nvl_error *err) __attribute__((weak));

static struct nvl_target *target;
static struct nvl_loop *loops[LOOPS_MAX];
static struct nvl_error err;
static int epoll_fd;
static char first[256], second[256]; /* the command's arguments */
static atomic_int nested_call, nested_poll, turns;
static atomic_llong hurried_at;

/* A second thread, with a reactor of its own. */
static struct {
	pthread_t thread;
	struct nvl_loop *loop;
	sem_t ready;
	pthread_mutex_t gate;
	int result;
} side = { .gate = PTHREAD_MUTEX_INITIALIZER };

/* Takes the place of the C library's, so that a test need not sit out the library's longest waits. */
int clock_gettime(clockid_t clock, struct timespec *now) /* NOLINT(readability-inconsistent-*) */
{
	long long since = hurried_at;
	int rc = (int)syscall(SYS_clock_gettime, clock, now);

	if (since && clock == CLOCK_MONOTONIC) {
		long long time = since + (now->tv_sec * NANOSECONDS + now->tv_nsec - since) * HASTE;

		*now = (struct timespec){ time / NANOSECONDS, time % NANOSECONDS };
	}
	return rc;
}

static int hurry(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	hurried_at = now.tv_sec * NANOSECONDS + now.tv_nsec;
	return 0;
}

static unsigned number(void)
{
	return (unsigned)strtoul(first, NULL, 10);
}

static int create(void)
{
	struct nvl_target_opts opts = {
		.size = sizeof(opts), .core_map = first, .rpc_socket = second, .no_huge = true
	};
	int rc = nvl_target_create(&opts, &target, &err);

	return rc ? rc : (int)nvl_target_reactor_count(target);
}

static int adopt(void)
{
	unsigned index = number();
	struct nvl_loop *loop;
	int rc = nvl_target_adopt_reactor(target, index, &loop, &err);

	if (rc)
		return rc;
	loops[index] = loop;
	return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, nvl_loop_fd(loop),
			 &(struct epoll_event){ EPOLLIN, { loop } });
}

static void *run_side(void *unused)
{
	side.result = nvl_target_adopt_reactor(target, number(), &side.loop, &err);
	sem_post(&side.ready);
	if (side.result)
		return unused;
	for (int state; (state = nvl_loop_poll(side.loop, NULL)) > 0;) {
		if (state == NVL_LOOP_IDLE)
			poll(&(struct pollfd){ .fd = nvl_loop_fd(side.loop), .events = POLLIN }, 1, -1);
		pthread_mutex_lock(&side.gate);
		pthread_mutex_unlock(&side.gate);
	}
	return unused;
}

static int adopt_aside(void)
{
	sem_init(&side.ready, 0, 0);
	if (pthread_create(&side.thread, NULL, run_side, NULL))
		abort();
	sem_wait(&side.ready);
	return side.result;
}

static int stall_side(void)
{
	return pthread_mutex_lock(&side.gate);
}

static int resume_side(void)
{
	return pthread_mutex_unlock(&side.gate);
}

static int poll_side(void)
{
	return nvl_loop_poll(side.loop, &err);
}

static int free_side(void)
{
	return nvl_loop_free(side.loop, &err);
}

static int start(void)
{
	return nvl_target_start(target, &err);
}

static int serve_rpc(void)
{
	return nvl_target_serve_rpc(target, &err);
}

static int export(void)
{
	struct nvl_export_opts opts = { .size = sizeof(opts), .path = first, .listen = second };

	return nvl_target_export(target, &opts, &err);
}

static int check_health(void)
{
	return nvl_target_check_health(target, number(), &err);
}

static int destroy(void)
{
	int rc = nvl_target_destroy(target, &err);

	if (side.loop) {
		pthread_join(side.thread, NULL);
		if (nvl_loop_free(side.loop, NULL))
			abort();
		side.loop = NULL;
	}
	return rc;
}

static int count_loops(void)
{
	int count = 0;

	for (unsigned i = 0; i < LOOPS_MAX; i++)
		count += loops[i] != NULL;
	return count;
}

static int count_turns(void)
{
	return turns;
}

static int measure_heap(void)
{
	struct mallinfo2 heap = mallinfo2();

	return (int)(heap.uordblks + heap.hblkhd);
}

/* A reactor logs a host's bad PDU in the middle of a turn. */
static void call_from_turn(void *unused, enum nvl_log_level level, const char *line)
{
	(void)unused;
	if (level != NVL_LOG_WARNING || !strstr(line, "ending queue"))
		return;
	if (loops[0])
		nested_poll = nvl_loop_poll(loops[0], NULL);
	nested_call = nvl_target_destroy(target, NULL);
}

static int nest(void)
{
	nvl_log_set_handler(call_from_turn, NULL);
	return 0;
}

static int get_nested_call(void)
{
	return nested_call;
}

static int get_nested_poll(void)
{
	return nested_poll;
}

static const struct {
	const char *name;
	int (*run)(void);
} commands[] = {
	{ "create", create },
	{ "adopt", adopt },
	{ "adopt_aside", adopt_aside },
	{ "stall_side", stall_side },
	{ "resume_side", resume_side },
	{ "poll_side", poll_side },
	{ "free_side", free_side },
	{ "start", start },
	{ "serve_rpc", serve_rpc },
	{ "export", export },
	{ "health", check_health },
	{ "destroy", destroy },
	{ "hurry", hurry },
	{ "loops", count_loops },
	{ "turns", count_turns },
	{ "heap", measure_heap },
	{ "nest", nest },
	{ "nested_call", get_nested_call },
	{ "nested_poll", get_nested_poll },
};

static int run_command(const char *word)
{
	for (size_t i = 0; i < sizeof(commands) / sizeof(commands[0]); i++)
		if (!strcmp(word, commands[i].name))
			return commands[i].run();
	return run_dpdk_command ? run_dpdk_command(word, &err) : -ENOSYS;
}

/* The test sends a line only once the last has its answer, so none waits in the stream's buffer. */
static bool answer(void)
{
	char line[1024], word[32] = "";

	if (!fgets(line, sizeof(line), stdin))
		return false;
	sscanf(line, "%31s %255s %255s", word, first, second);
	err.message[0] = '\0';

	int result = run_command(word);

	printf("%d %s\n", result, err.message);
	return !fflush(stdout);
}

static void take_turn(struct nvl_loop *loop)
{
	int state = nvl_loop_poll(loop, NULL);

	turns++;
	if (state > 0)
		return;
	if (state < 0 || epoll_ctl(epoll_fd, EPOLL_CTL_DEL, nvl_loop_fd(loop), NULL))
		abort();
	for (unsigned i = 0; i < LOOPS_MAX; i++)
		if (loops[i] == loop)
			loops[i] = NULL;
	if (nvl_loop_free(loop, NULL))
		abort();
}

int main(void)
{
	epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	epoll_ctl(epoll_fd, EPOLL_CTL_ADD, STDIN_FILENO, &(struct epoll_event){ .events = EPOLLIN });
	for (;;) {
		struct epoll_event event;

		if (epoll_wait(epoll_fd, &event, 1, -1) < 1)
			continue;
		if (event.data.ptr)
			take_turn(event.data.ptr);
		else if (!answer())
			return 0;
	}
}
