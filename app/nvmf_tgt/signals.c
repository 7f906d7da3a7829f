#include "signals.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A signal is taken and noted under the lock, so it is always either pending or in `taken`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int fds[WISHES], taken[WISHES];

bool signals_block(void)
{
	sigset_t sets[WISHES];

	sigemptyset(&sets[WISH_STOP]);
	sigaddset(&sets[WISH_STOP], SIGINT);
	sigaddset(&sets[WISH_STOP], SIGTERM);
	sigemptyset(&sets[WISH_RELOAD]);
	sigaddset(&sets[WISH_RELOAD], SIGHUP);
	for (enum wish wish = 0; wish < WISHES; wish++) {
		pthread_sigmask(SIG_BLOCK, &sets[wish], NULL);

		/* The daemon may have been started without the standard descriptors. */
		int fd = signalfd(-1, &sets[wish], SFD_NONBLOCK | SFD_CLOEXEC);

		fds[wish] = fd < 0 ? fd : fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
		if (fds[wish] < 0)
			return false;
		close(fd);
	}
	return true;
}

/* A preloaded TCP stack replaces poll, and may spin in it. */
bool signals_await(enum wish wish, int timeout_ms)
{
	struct timespec limit = { .tv_sec = timeout_ms / 1000, .tv_nsec = timeout_ms % 1000 * 1000000L };
	struct pollfd watched = { .fd = fds[wish], .events = POLLIN };
	struct signalfd_siginfo info;

	syscall(SYS_ppoll, &watched, 1, timeout_ms < 0 ? NULL : &limit, NULL, 0);
	pthread_mutex_lock(&lock);

	bool has_come = read(fds[wish], &info, sizeof(info)) == sizeof(info);

	if (has_come)
		taken[wish] = (int)info.ssi_signo;
	pthread_mutex_unlock(&lock);
	return has_come;
}

void signals_fulfil(enum wish wish)
{
	pthread_mutex_lock(&lock);
	taken[wish] = 0;
	pthread_mutex_unlock(&lock);
}

void signals_hand_over(void)
{
	pthread_mutex_lock(&lock);
	for (enum wish wish = 0; wish < WISHES; wish++)
		if (taken[wish])
			kill(getpid(), taken[wish]);
}

void signals_take_back(void)
{
	pthread_mutex_unlock(&lock);
}
