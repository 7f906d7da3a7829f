#include "env/keeper.h"

#include "env/env.h"
#include "env/memory.h"
#include "env/pci.h"
#include "util/clock.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define STACK_SIZE ((size_t)64 * KIB)
#define EXIT_TIME (10 * SEC)

/* glibc's other name for clone. ThreadSanitizer takes a call of the first for a fork. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __clone(int (*run)(void *), void *stack, int flags, void *arg, ...);

/* It shares the thread-local data of the thread that started it, so it makes nothing but system calls. */
__attribute__((no_sanitize("address", "thread", "undefined"))) static int keep(void *arg)
{
	long fd = (long)arg;
	char byte;

	syscall(SYS_prctl, PR_SET_NAME, "nvl-keeper");
	if (!syscall(SYS_close_range, 0, fd - 1, 0) && !syscall(SYS_close_range, fd + 1, ~0U, 0))
		syscall(SYS_read, fd, &byte, 1);
	return 0;
}

void nvl_keeper_start(struct nvl_keeper *keeper)
{
	sigset_t all, before;
	int ends[2];

	*keeper = (struct nvl_keeper){ 0 };
	if (nvl_env_has_hugepage_heap() || nvl_dma_is_physical() || nvl_pci_has_open_devices() ||
	    pipe2(ends, O_CLOEXEC))
		return;

	char *stack = malloc(STACK_SIZE);

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);

	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	pid_t pid = stack ? __clone(keep, stack + STACK_SIZE, CLONE_VM | SIGCHLD, (void *)(long)ends[0]) : -1;

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	close(ends[0]);
	if (pid > 0) {
		*keeper = (struct nvl_keeper){ pid, ends[1], stack };
		return;
	}
	close(ends[1]);
	free(stack);
}

void nvl_keeper_dismiss(struct nvl_keeper *keeper)
{
	if (keeper->pid && keeper->fd >= 0)
		close(keeper->fd);
	keeper->fd = -1;
}

void nvl_keeper_reap(struct nvl_keeper *keeper)
{
	nvl_keeper_dismiss(keeper);
	if (keeper->pid && nvl_wait_until(waitpid(keeper->pid, NULL, WNOHANG), EXIT_TIME))
		free(keeper->stack);
	*keeper = (struct nvl_keeper){ 0 };
}
