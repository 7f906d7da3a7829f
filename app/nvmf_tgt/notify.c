#include "notify.h"

#include "output.h"
#include "signals.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define SEND_SECONDS 5
/* A check may take as long as the pause before it, so one slow or failed check is not fatal. */
#define CHECKS_PER_TIMEOUT 4
#define PAUSE_MAX_MS 5000

struct manager {
	int fd; /* -1 if there is none */
	struct sockaddr_un address;
	socklen_t address_len;
	unsigned pause_ms; /* between checks; 0 without a watchdog */
	struct nvl_target *target;
	sem_t has_taken_over;
	bool unreachable, unhealthy; /* so that each spell is logged once */
};

static struct manager systemd;

static void find_manager(struct manager *manager)
{
	const char *name = getenv("NOTIFY_SOCKET");
	size_t len = name ? strlen(name) : 0;

	*manager = (struct manager){ .fd = -1, .address.sun_family = AF_UNIX };
	if (!len)
		return;
	if ((name[0] != '/' && name[0] != '@') || len >= sizeof(manager->address.sun_path)) {
		say(NVL_LOG_WARNING,
		    "NOTIFY_SOCKET has no effect: it must begin with / or @, and have at most %zu bytes",
		    sizeof(manager->address.sun_path) - 1);
		return;
	}
	memcpy(manager->address.sun_path, name, len);
	if (name[0] == '@')
		manager->address.sun_path[0] = '\0';
	manager->address_len = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + len);
	manager->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (manager->fd < 0)
		say(NVL_LOG_WARNING, "cannot open a socket for NOTIFY_SOCKET: %m");
	else
		setsockopt(manager->fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){ .tv_sec = SEND_SECONDS },
			   sizeof(struct timeval));
}

/* Never connected, because systemd makes its socket anew when it executes itself again. */
static void tell(struct manager *manager, const char *text)
{
	if (manager->fd < 0)
		return;

	bool failed = TEMP_FAILURE_RETRY(sendto(manager->fd, text, strlen(text), MSG_NOSIGNAL,
						(const struct sockaddr *)&manager->address,
						manager->address_len)) < 0;

	if (failed && !manager->unreachable)
		say(NVL_LOG_WARNING, "cannot send %s to NOTIFY_SOCKET: %m", text);
	manager->unreachable = failed;
}

/* 0 if the variable is unset or is no number. */
static unsigned long long number_in(const char *variable)
{
	const char *text = getenv(variable);

	if (!text)
		return 0;
	if (*text && !text[strspn(text, "0123456789")])
		return strtoull(text, NULL, 10);
	say(NVL_LOG_WARNING, "%s has no effect: it is not a number", variable);
	return 0;
}

/* Milliseconds between checks, or 0 if no watchdog watches this process. */
static unsigned watchdog_pause(void)
{
	unsigned long long timeout_us = number_in("WATCHDOG_USEC"), pid = number_in("WATCHDOG_PID");
	unsigned long long pause = timeout_us / 1000 / CHECKS_PER_TIMEOUT;

	if (!timeout_us || (pid && pid != (unsigned long long)getpid()))
		return 0;
	return pause > PAUSE_MAX_MS ? PAUSE_MAX_MS : pause ? (unsigned)pause : 1;
}

static void check(struct manager *manager)
{
	struct nvl_error err;
	bool unhealthy = nvl_target_check_health(manager->target, manager->pause_ms, &err) != 0;

	if (!unhealthy)
		tell(manager, "WATCHDOG=1");
	if (unhealthy && !manager->unhealthy)
		say(NVL_LOG_ERROR, "%s; the watchdog will end the target if this lasts", err.message);
	else if (!unhealthy && manager->unhealthy)
		say(NVL_LOG_WARNING, "every reactor turns again");
	manager->unhealthy = unhealthy;
}

static void *check_meanwhile(void *arg)
{
	struct manager *manager = arg;

	for (struct timespec due;;) {
		clock_gettime(CLOCK_REALTIME, &due);
		due.tv_nsec += manager->pause_ms % 1000 * 1000000L;
		due.tv_sec += manager->pause_ms / 1000 + due.tv_nsec / 1000000000L;
		due.tv_nsec %= 1000000000L;
		if (!sem_timedwait(&manager->has_taken_over, &due))
			return NULL;
		check(manager);
	}
}

int notify_take_over(struct nvl_target *target, bool *has_taken_over, struct nvl_error *err)
{
	pthread_t thread;

	find_manager(&systemd);
	systemd.pause_ms = systemd.fd < 0 ? 0 : watchdog_pause();
	systemd.target = target;
	sem_init(&systemd.has_taken_over, 0, 0);

	bool has_thread = systemd.pause_ms && !pthread_create(&thread, NULL, check_meanwhile, &systemd);
	int rc = nvl_target_take_over(target, has_taken_over, err);

	sem_post(&systemd.has_taken_over);
	if (has_thread)
		pthread_join(thread, NULL);
	if (!rc && *has_taken_over && systemd.pause_ms) /* the next upgrade may come before the next check */
		check(&systemd);
	return rc;
}

void notify_until_signal(void)
{
	tell(&systemd, "READY=1");
	while (!signals_await(WISH_STOP, systemd.pause_ms ? (int)systemd.pause_ms : -1))
		if (systemd.pause_ms)
			check(&systemd);
	tell(&systemd, "STOPPING=1");
	if (systemd.fd >= 0)
		close(systemd.fd);
}
