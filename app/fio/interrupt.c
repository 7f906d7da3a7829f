#include "interrupt.h"

#include "util/base.h"

#include <signal.h>

static sighandler_t fio_handlers[NSIG];
static bool interrupted;

static void note_and_pass_on(int number)
{
	nvl_store(interrupted, true);
	fio_handlers[number](number);
}

static void watch(int number)
{
	struct sigaction action;

	if (sigaction(number, NULL, &action) || action.sa_flags & SA_SIGINFO ||
	    action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN)
		return;
	fio_handlers[number] = action.sa_handler;
	action.sa_handler = note_and_pass_on;
	sigaction(number, &action, NULL);
}

void interrupt_watch(void)
{
	watch(SIGINT);
	watch(SIGTERM);
}

bool interrupt_has_come(void)
{
	return nvl_load(interrupted);
}
