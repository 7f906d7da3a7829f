/* A program that has opted in to upgrades, and whose main thread takes its reactor's turns. Its argument is
 * the RPC socket. */
#include <nvlane/reactor.h>
#include <nvlane/target.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

static void say(void *line)
{
	puts(line);
	fflush(stdout);
}

int main(int argc, char **argv)
{
	static char farewell[] = "before the exec";
	struct nvl_target_opts opts = { .size = sizeof(opts),
					.rpc_socket = argv[argc - 1],
					.upgrade_argv = argv,
					.before_exec = say,
					.upgrade_context = farewell };
	struct nvl_target *target;
	struct nvl_loop *loop;
	struct nvl_error err;
	bool has_taken_over;

	if (argc > 1 && !strcmp(argv[1], "--check-upgrade"))
		return nvl_upgrade_check(&err) ? fprintf(stderr, "%s\n", err.message), 1 : 0;
	if (nvl_target_create(&opts, &target, &err) || nvl_target_adopt_reactor(target, 0, &loop, &err) ||
	    nvl_target_take_over(target, &has_taken_over, &err) ||
	    (!has_taken_over && nvl_target_start(target, &err)) || nvl_target_serve_rpc(target, &err))
		return fprintf(stderr, "%s\n", err.message), 1;
	puts(has_taken_over ? "has taken over" : "has started");
	fflush(stdout);
	for (;;)
		if (nvl_loop_poll(loop, NULL) == NVL_LOOP_IDLE)
			poll(&(struct pollfd){ .fd = nvl_loop_fd(loop), .events = POLLIN }, 1, -1);
}
