/* Takes most of one core away from whatever else runs there, and counts how much it left. A braked target is
 * always the bottleneck, so its IOPS divided by that share is its rate on a whole core, interrupts included,
 * however it polls.
 *
 * Run it at real-time priority. It counts from SIGUSR1. At SIGUSR2 or SIGTERM it prints the share and ends.
 */
#include "wire.h"

#include <signal.h>
#include <stdio.h>

/* A step of the clock between these is an interrupt, and the target's. A longer one is the hypervisor's. */
#define INTERRUPT_MIN (USEC / 2)
#define INTERRUPT_MAX (100 * USEC)

static volatile sig_atomic_t restarting, stopping;

static void note(int number)
{
	if (number == SIGUSR1)
		restarting = true;
	else
		stopping = true;
}

/* Returns the part of that time which the target did not get. */
static uint64_t spin(uint64_t duration)
{
	uint64_t taken = 0;

	for (uint64_t last = clock_ns(), end = last + duration, now; (now = clock_ns()) < end; last = now)
		if (now - last < INTERRUPT_MIN || now - last > INTERRUPT_MAX)
			taken += now - last;
	return taken;
}

int main(int argc, char **argv)
{
	if (argc != 3)
		die("usage: brake SPIN_MICROSECONDS SLEEP_MICROSECONDS");

	uint64_t duration = parse_number(argv[1]) * USEC, since = clock_ns(), taken = 0;
	struct timespec nap = { .tv_nsec = (long)(parse_number(argv[2]) * USEC) };

	signal(SIGUSR1, note);
	signal(SIGUSR2, note);
	signal(SIGTERM, note);
	puts("ready");
	fflush(stdout);
	/* Only whole periods count. */
	while (!stopping) {
		if (restarting) {
			restarting = false;
			taken = 0;
			since = clock_ns();
		}
		taken += spin(duration);
		nanosleep(&nap, NULL);
	}
	printf("%.5f\n", 1 - (double)taken / (double)(clock_ns() - since));
	return EXIT_SUCCESS;
}
