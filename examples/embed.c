/* A whole target: serves a 64 MiB RAM disk on 127.0.0.1 until SIGINT or SIGTERM.
 *   cc embed.c -o embed $(pkg-config --cflags --libs nvlane) && ./embed [PORT] */
#include <nvlane/setup.h>
#include <signal.h>
#include <stdio.h>

#define NQN "nqn.2025-01.org.example:embed"

static bool serve(struct nvl_target *target, const char *port, struct nvl_error *err)
{
	struct nvl_disk_config disk = { sizeof(disk), .kind = "malloc", .name = "ram", .num_blocks = 16384,
					.block_size = 4096 };
	struct nvl_subsystem_config subsystem = { sizeof(subsystem), .nqn = NQN, .allow_any_host = true };
	struct nvl_namespace_config ns = { sizeof(ns), .bdev_name = "ram" };
	struct nvl_listener_config listener = { sizeof(listener), .traddr = "127.0.0.1", .trsvcid = port };

	return !nvl_target_start(target, err) && !nvl_create_transport(target, NULL, err) &&
	       !nvl_create_disk(target, &disk, err) && !nvl_create_subsystem(target, &subsystem, err) &&
	       !nvl_add_namespace(target, NQN, &ns, NULL, err) &&
	       !nvl_add_listener(target, NQN, &listener, err);
}

int main(int argc, char **argv)
{
	const char *port = argc > 1 ? argv[1] : "4420";
	struct nvl_target_opts opts = { sizeof(opts), .no_pci = true };
	struct nvl_target *target = NULL;
	struct nvl_error err;
	sigset_t stop;

	sigemptyset(&stop);
	sigaddset(&stop, SIGINT);
	sigaddset(&stop, SIGTERM);
	sigprocmask(SIG_BLOCK, &stop, NULL);

	bool ok = !nvl_target_create(&opts, &target, &err) && serve(target, port, &err);

	if (ok) {
		fprintf(stderr, "nvme connect -t tcp -a 127.0.0.1 -s %s -n " NQN "\n", port);
		sigwait(&stop, &(int){ 0 });
	}
	if (target && nvl_target_destroy(target, ok ? &err : NULL))
		ok = false;
	if (!ok)
		fprintf(stderr, "embed: %s\n", err.message);
	return !ok;
}
