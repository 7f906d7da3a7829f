/* Time, threads and listening sockets. Whoever sleeps runs the reactors. */
#include "fuzz.h"

#include "util/clock.h"
#include "util/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#define BOOT_TIME (1000 * SEC)
#define TURN_TIME (5 * USEC)
/* A sleep may last longer than asked, which makes a wait of 30 s cheap. */
#define IDLE_SLEEP (100 * MSEC)
#define TURNS_MAX 100000U
#define PORTS_MAX 256U

static struct nvl_target *target;
static struct nvl_listening *ports[PORTS_MAX];
static unsigned port_count;
static uint64_t now, random_count;

void fail(const char *format, ...)
{
	va_list args;

	fputs("invariant broken: ", stderr);
	va_start(args, format);
	vfprintf(stderr, format, args);
	va_end(args);
	fputc('\n', stderr);
	abort();
}

static bool turn_all(void)
{
	bool worked = false;

	now += TURN_TIME;
	for (unsigned i = 0; i < REACTORS; i++) {
		worked |= nvl_reactor_turn(target->reactors.at[i]) == NVL_WORKED;
		buffers_quarantine(&target->reactors.at[i]->pool);
	}
	for (unsigned i = 0; i < REACTORS; i++)
		worked |= target->reactors.at[i]->mailbox.newest != NULL;
	return worked;
}

void machine_settle(void)
{
	for (unsigned turns = 0; turn_all(); turns++)
		REQUIRE(turns < TURNS_MAX, "the reactors never become idle");
}

void machine_wait(uint64_t duration)
{
	now += duration;
	machine_settle();
}

REPLACE(nvl_clock_now);
uint64_t fake_nvl_clock_now(void)
{
	return now;
}

REPLACE(nvl_clock_sleep);
void fake_nvl_clock_sleep(uint64_t duration)
{
	now += turn_all() ? duration : IDLE_SLEEP;
}

REPLACE(getrandom);
ssize_t fake_getrandom(void *to, size_t len, NVL_UNUSED unsigned flags)
{
	random_count++;
	memcpy(memset(to, 0x5a, len), &random_count, NVL_MIN(len, sizeof(random_count)));
	return (ssize_t)len;
}

static void check_log_line(void *shown, NVL_UNUSED enum nvl_log_level level, const char *line)
{
	for (const char *at = line; *at; at++)
		REQUIRE((uint8_t)*at >= ' ', "a log line has a control character: %s", line);
	if (shown)
		fprintf(stderr, "log: %s\n", line);
}

/* The real limits would last from one input to the next. */
REPLACE(nvl_log_within) NVL_PRINTF(3);
void fake_nvl_log_within(NVL_UNUSED struct nvl_log_limit *limit, enum nvl_log_level level, const char *format,
			 ...)
{
	char line[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	nvl_log(level, "%s", line);
}

struct nvl_target *machine_boot(uint32_t seed)
{
	static struct nvl_cores cores = { .count = REACTORS };
	struct nvl_error err;

	now = BOOT_TIME;
	random_count = (uint64_t)seed << 32;
	nvl_log_set_handler(check_log_line, getenv("NVL_FUZZ_LOG"));
	nvl_log_set_level(NVL_LOG_NOTICE);
	nvl_log_set_flag("all", false, NULL);
	for (unsigned i = 0; i < REACTORS; i++) {
		cores.core[i].id = i;
		CPU_SET(i, &cores.core[i].cpus);
	}
	REQUIRE(!nvl_target_new(&cores, &target, &err), "no target: %s", err.message);
	target->may_signal = true;
	return target;
}

void machine_halt(void)
{
	struct nvl_error err;

	REQUIRE(!nvl_target_destroy(target, &err), "the target does not stop: %s", err.message);
	REQUIRE(!port_count, "a port still listens");
	target = NULL;
}

REPLACE(nvl_reactors_start);
int fake_nvl_reactors_start(struct nvl_reactors *reactors, NVL_UNUSED struct nvl_error *err)
{
	nvl_reactors_set_started(reactors, true);
	return 0;
}

REPLACE(nvl_reactors_stop);
void fake_nvl_reactors_stop(struct nvl_reactors *reactors)
{
	nvl_reactors_sync(reactors);
	nvl_reactors_set_started(reactors, false);
}

REPLACE(nvl_env_reserve_cores);
void fake_nvl_env_reserve_cores(NVL_UNUSED const struct nvl_cores *cores)
{
}

REPLACE(nvl_env_node_of_cpu);
int fake_nvl_env_node_of_cpu(NVL_UNUSED int cpu)
{
	return 0;
}

REPLACE(nvl_acceptor_start);
int fake_nvl_acceptor_start(struct nvl_acceptor *acceptor, NVL_UNUSED struct nvl_error *err)
{
	acceptor->held = false;
	return 0;
}

REPLACE(nvl_acceptor_stop);
void fake_nvl_acceptor_stop(struct nvl_acceptor *acceptor)
{
	REQUIRE(!acceptor->held, "the acceptor was never let go");
}

REPLACE(nvl_acceptor_hold);
void fake_nvl_acceptor_hold(struct nvl_acceptor *acceptor, bool hold)
{
	acceptor->held = hold;
}

/* A wildcard address takes its whole port. */
static bool is_taken(const union nvl_endpoint *at)
{
	for (unsigned i = 0; i < port_count; i++) {
		const union nvl_endpoint *other = &ports[i]->at;

		if (nvl_endpoint_size(other) == nvl_endpoint_size(at) &&
		    nvl_endpoint_port(other) == nvl_endpoint_port(at) &&
		    (nvl_endpoint_is_wildcard(other) || nvl_endpoint_is_wildcard(at)))
			return true;
	}
	return false;
}

REPLACE(nvl_acceptor_listen);
int fake_nvl_acceptor_listen(NVL_UNUSED struct nvl_acceptor *acceptor, struct nvl_listening *listening,
			     NVL_UNUSED const struct nvl_sock_opts *opts, struct nvl_error *err)
{
	if (nvl_endpoint_port(&listening->at) < IPPORT_RESERVED)
		return nvl_fail(err, EACCES, "cannot listen: %m");
	if (is_taken(&listening->at))
		return nvl_fail(err, EADDRINUSE, "cannot listen: %m");
	if (port_count == PORTS_MAX)
		return nvl_fail(err, EMFILE, "cannot create a socket: %m");
	ports[port_count++] = listening;
	return 0;
}

REPLACE(nvl_acceptor_unlisten);
void fake_nvl_acceptor_unlisten(NVL_UNUSED struct nvl_acceptor *acceptor, struct nvl_listening *listening)
{
	unsigned kept = 0;

	for (unsigned i = 0; i < port_count; i++)
		if (ports[i] != listening)
			ports[kept++] = ports[i];
	REQUIRE(kept < port_count, "a port is closed that does not listen");
	port_count = kept;
}

bool machine_accept(unsigned index, int fd)
{
	if (index >= port_count)
		return false;
	ports[index]->accepted(ports[index], fd);
	return true;
}
