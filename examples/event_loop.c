/* Serves a file from the program's own event loop, until SIGINT or SIGTERM.
 *
 *     cc event_loop.c -o event_loop $(pkg-config --cflags --libs nvlane)
 *     ./event_loop disk.img 127.0.0.1:4420 */
#include <errno.h>
#include <nvlane/reactor.h>
#include <nvlane/target.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>

static int report(const struct nvl_error *err)
{
	fprintf(stderr, "event_loop: %s\n", err->message);
	return 1;
}

/* The reactor is one more descriptor among the program's own. */
static int run(struct nvl_loop *loop, int signals)
{
	struct pollfd fds[] = { { .fd = signals, .events = POLLIN },
				{ .fd = nvl_loop_fd(loop), .events = POLLIN } };
	struct nvl_error err;

	while (!fds[0].revents) {
		if (poll(fds, 2, -1) < 0 && errno != EINTR) {
			perror("event_loop: poll");
			return 1;
		}
		if (fds[1].revents && nvl_loop_poll(loop, &err) < 0)
			return report(&err);
	}
	return 0;
}

static int serve(const char *path, const char *address, int signals)
{
	struct nvl_target_opts opts = { .size = sizeof(opts), .no_huge = true, .no_pci = true };
	struct nvl_export_opts disk = { .size = sizeof(disk), .path = path, .listen = address };
	struct nvl_loop *loop = NULL;
	struct nvl_target *target;
	struct nvl_error err;
	int status;

	if (nvl_target_create(&opts, &target, &err))
		return report(&err);
	if (nvl_target_adopt_reactor(target, 0, &loop, &err) || nvl_target_start(target, &err) ||
	    nvl_target_export(target, &disk, &err)) {
		status = report(&err);
	} else {
		printf("serving %s on %s\n", path, address);
		fflush(stdout);
		status = run(loop, signals);
	}
	/* This takes the reactor's last turns itself. */
	if (nvl_target_destroy(target, &err))
		status = report(&err);
	nvl_loop_free(loop, NULL);
	return status;
}

int main(int argc, char **argv)
{
	sigset_t stop;

	if (argc != 3) {
		fputs("usage: event_loop FILE ADDRESS:PORT\n", stderr);
		return 2;
	}
	sigemptyset(&stop);
	sigaddset(&stop, SIGINT);
	sigaddset(&stop, SIGTERM);
	sigprocmask(SIG_BLOCK, &stop, NULL);

	int signals = signalfd(-1, &stop, SFD_CLOEXEC);

	if (signals < 0) {
		perror("event_loop: signalfd");
		return 1;
	}
	return serve(argv[1], argv[2], signals);
}
