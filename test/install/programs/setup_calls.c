/* Makes the calls of nvlane/setup.h for test_embed_setup.py.
 *
 * usage: setup_calls RPC_SOCKET STATE_FILE PORT DISK_FILE; the first two may be empty.
 * Each line of input is a step's name or "METHOD PARAMS", and gets one line in answer. A call that does not
 * end as expected ends the program. */
#include <errno.h>
#include <nvlane/setup.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NQN "nqn.2025-01.org.example:typed"
#define HOST "nqn.2025-01.org.example:friend"
#define DISK_UUID "11111111-2222-4333-8444-555555555555"
#define NS_UUID "66666666-7777-4888-8999-aaaaaaaaaaaa"
#define THREADS 4

#define OPTIONS(...) .options = ((const char *const[]){ __VA_ARGS__, NULL })
#define CONFIG(what, ...) (&(struct nvl_##what##_config){ sizeof(struct nvl_##what##_config), __VA_ARGS__ })
#define RAM(...) CONFIG(disk, .kind = "malloc", .num_blocks = 2048, .block_size = 512, __VA_ARGS__)
#define LISTENER                                                                                             \
	CONFIG(listener, .traddr = "127.0.0.1", .trsvcid = port, OPTIONS("sock_impl=posix", "adrfam=ipv4"))

#define FAILS(code, words, call, ...) expect(__LINE__, call(target, __VA_ARGS__, &err), code, words)
#define WORKS(call, ...) FAILS(0, "", call, __VA_ARGS__)
#define HOLDS(condition) expect(__LINE__, !(condition), 0, "")

static struct nvl_target *target;
static _Thread_local struct nvl_error err;
static const char *port, *disk_file;
static char huge[300 * 1024];

static void expect(int line, int rc, int code, const char *words)
{
	if (rc != -code || (code && (err.code != code || !strstr(err.message, words)))) {
		printf("line %d: expected %d '%s', got %d '%s'\n", line, -code, words, rc, err.message);
		exit(1);
	}
	err = (struct nvl_error){ 0 };
}

static void start(void)
{
	FAILS(EPERM, "after nvl_target_start", nvl_create_transport, NULL);
	FAILS(EPERM, "after nvl_target_start", nvl_create_disk, RAM(.name = "early"));
	FAILS(ENODEV, "early", nvl_delete_disk, "early");
	HOLDS(!nvl_target_start(target, &err));
	FAILS(EPERM, "before nvl_target_start", nvl_target_call, "nvmf_set_crdt", NULL, NULL);
}

static void build(void)
{
	uint32_t nsid = 0;

	WORKS(nvl_create_transport, CONFIG(transport, .max_queue_depth = 130, .max_io_qpairs_per_ctrlr = 5,
					   .max_io_size = 65536, .in_capsule_data_size = 8192,
					   OPTIONS("c2h_success=false", "masked_oncs=nvmcmps, nvmwzsv")));
	WORKS(nvl_create_disk, RAM(.name = "r\u00e4m \"=\\", .uuid = DISK_UUID,
				   OPTIONS("numa_id=-1", "physical_block_size=4096")));
	WORKS(nvl_create_disk,
	      CONFIG(disk, .kind = "aio", .name = "file", .filename = disk_file, .block_size = 4096));
	WORKS(nvl_create_disk,
	      CONFIG(disk, .kind = "null", OPTIONS("name=a=b", "num_blocks=8589934592", "block_size=512")));
	WORKS(nvl_create_disk, CONFIG(disk, .kind = "delay", .name = "slow", .base_bdev_name = "a=b",
				      OPTIONS("avg_read_latency=1", "p99_read_latency=2",
					      "avg_write_latency=3", "p99_write_latency=4")));
	WORKS(nvl_create_disk, CONFIG(disk, .kind = "error", .base_bdev_name = "slow"));
	WORKS(nvl_create_subsystem,
	      CONFIG(subsystem, .nqn = NQN, .serial_number = "0042", .model_number = "Typed",
		     .max_namespaces = 9, OPTIONS("min_cntlid=7")));
	WORKS(nvl_add_namespace, NQN, CONFIG(namespace, .bdev_name = "file"), &nsid);
	HOLDS(nsid == 1);
	WORKS(nvl_add_namespace, NQN,
	      CONFIG(namespace, .bdev_name = "EE_slow", .nsid = 5, .uuid = NS_UUID,
		     OPTIONS("eui64=0123456789012345")),
	      &nsid);
	HOLDS(nsid == 5);
	WORKS(nvl_allow_host, NQN, HOST);
	WORKS(nvl_add_listener, NQN, LISTENER);
}

static void tear_down(void)
{
	WORKS(nvl_remove_listener, NQN, LISTENER);
	WORKS(nvl_remove_host, NQN, HOST);
	WORKS(nvl_remove_namespace, NQN, 1);
	WORKS(nvl_remove_namespace, NQN, 5);
	WORKS(nvl_delete_disk, "EE_slow");
	WORKS(nvl_delete_disk, "slow");
	WORKS(nvl_delete_disk, "a=b");
	WORKS(nvl_delete_disk, "file");
	WORKS(nvl_delete_disk, "r\u00e4m \"=\\");
}

static void delete_subsystem(void)
{
	WORKS(nvl_delete_subsystem, NQN);
}

static void open_up(void)
{
	WORKS(nvl_allow_any_host, NQN, true);
}

static void close_up(void)
{
	WORKS(nvl_allow_any_host, NQN, false);
}

static void read_only_file(void)
{
	WORKS(nvl_create_disk,
	      CONFIG(disk, .kind = "uring", .name = "ro", .filename = disk_file, .readonly = true));
}

/* The remote subsystem is the target's own. */
static void attach(void)
{
	WORKS(nvl_attach_controller,
	      CONFIG(controller, .name = "far", .trtype = "tcp", .traddr = "127.0.0.1", .trsvcid = port,
		     .subnqn = NQN, .hostnqn = HOST, OPTIONS("ddgst=true")));
	FAILS(EINVAL, "nvl_detach_controller", nvl_delete_disk, "farn1");
}

static void detach(void)
{
	WORKS(nvl_detach_controller, "far");
}

static void refuse_nulls(void)
{
	expect(__LINE__, nvl_create_transport(NULL, NULL, &err), EINVAL, "target is NULL");
	HOLDS(nvl_delete_subsystem(target, NULL, NULL) == -EINVAL);
	FAILS(EINVAL, "config is NULL", nvl_create_disk, NULL);
	FAILS(EINVAL, "config is NULL", nvl_attach_controller, NULL);
	FAILS(EINVAL, "config is NULL", nvl_create_subsystem, NULL);
	FAILS(EINVAL, "config is NULL", nvl_add_namespace, NQN, NULL, NULL);
	FAILS(EINVAL, "config is NULL", nvl_add_listener, NQN, NULL);
	FAILS(EINVAL, "config is NULL", nvl_remove_listener, NQN, NULL);
	FAILS(EINVAL, "kind is NULL", nvl_create_disk, CONFIG(disk, .name = "x"));
	FAILS(EINVAL, "name is NULL", nvl_delete_disk, NULL);
	FAILS(EINVAL, "method is NULL", nvl_target_call, NULL, NULL, NULL);
	FAILS(EINVAL, "name is missing", nvl_detach_controller, NULL);
	FAILS(EINVAL, "nqn is missing", nvl_remove_namespace, NULL, 1);
	FAILS(EINVAL, "nqn is missing", nvl_allow_any_host, NULL, true);
	FAILS(EINVAL, "host is missing", nvl_allow_host, NQN, NULL);
	FAILS(EINVAL, "host is missing", nvl_remove_host, NQN, NULL);
	FAILS(EINVAL, "bdev_name is missing", nvl_add_namespace, NQN, CONFIG(namespace, .nsid = 0), NULL);
	FAILS(EINVAL, "traddr is missing", nvl_add_listener, NQN, CONFIG(listener, .trsvcid = port));
}

static void refuse_values(void)
{
	FAILS(EINVAL, "'a\\xff' holds a control character or is not UTF-8", nvl_create_disk,
	      RAM(.name = "a\xff"));
	FAILS(EINVAL, "control character", nvl_create_disk, RAM(OPTIONS("name=a\nb")));
	FAILS(EINVAL, "longer than 255 bytes", nvl_create_disk, RAM(.name = huge + sizeof(huge) - 257));
	FAILS(EINVAL, "256 KiB", nvl_create_disk, RAM(.name = huge));
	FAILS(EINVAL, "no method bdev_xxx", nvl_create_disk, CONFIG(disk, .kind = huge));
	FAILS(ENODEV, "xxx", nvl_delete_disk, huge);
	FAILS(EINVAL, "no method bdev_tape_create", nvl_create_disk, CONFIG(disk, .kind = "tape"));
	FAILS(EINVAL, "nvl_attach_controller", nvl_create_disk, CONFIG(disk, .kind = "nvme"));
	FAILS(EINVAL, "no parameter 'filename'", nvl_create_disk, RAM(.filename = disk_file));
	FAILS(EINVAL, "range", nvl_create_disk,
	      CONFIG(disk, .kind = "null", .name = "x", .num_blocks = UINT64_MAX, .block_size = 512));
	FAILS(EINVAL, "not name=value", nvl_create_disk, RAM(OPTIONS("numa_id")));
	FAILS(EINVAL, "not name=value", nvl_create_disk, RAM(OPTIONS("=1")));
	FAILS(EINVAL, "not name=value", nvl_create_disk, RAM(OPTIONS(huge)));
	FAILS(EINVAL, "decimal integer", nvl_create_disk, RAM(OPTIONS("numa_id=")));
	FAILS(EINVAL, "decimal integer", nvl_create_disk, RAM(OPTIONS("physical_block_size=4k")));
	FAILS(EINVAL, "range", nvl_create_disk, RAM(OPTIONS("physical_block_size=99999999999999999999")));
	FAILS(EINVAL, "range", nvl_create_disk, RAM(OPTIONS("physical_block_size=-1")));
	FAILS(EINVAL, "block_size is given twice", nvl_create_disk, RAM(OPTIONS("block_size=4096")));
	FAILS(EINVAL, "name is given twice", nvl_create_disk, RAM(OPTIONS("name=a", "name=b")));
	FAILS(EINVAL, "config=KEY=VALUE", nvl_create_disk, CONFIG(disk, .kind = "rbd", OPTIONS("config=a")));
	FAILS(EINVAL, "config's a is given twice", nvl_create_disk,
	      CONFIG(disk, .kind = "rbd", OPTIONS("config=a=1", "config=b=2", "config=a=3")));
	FAILS(EINVAL, "true or false", nvl_create_subsystem,
	      CONFIG(subsystem, .nqn = NQN "2", OPTIONS("ana_reporting=1")));
	FAILS(EINVAL, "did you mean c2h_success?", nvl_create_transport,
	      CONFIG(transport, OPTIONS("c2h_sucess=true")));
	FAILS(EINVAL, "did you mean nguid?", nvl_add_namespace, NQN, CONFIG(namespace, OPTIONS("nguuid=1")),
	      NULL);
	FAILS(EINVAL, "its members", nvl_add_namespace, NQN, CONFIG(namespace, OPTIONS("namespace={}")),
	      NULL);
	FAILS(EINVAL, "no parameter 'colour'", nvl_remove_listener, NQN,
	      CONFIG(listener, .traddr = "127.0.0.1", .trsvcid = port, OPTIONS("colour=red")));
	FAILS(EINVAL, "no TLS", nvl_add_listener, NQN,
	      CONFIG(listener, .traddr = "127.0.0.1", .trsvcid = port,
		     OPTIONS("secure_channel=true", "sock_impl=posix")));
}

static void refuse_changes(void)
{
	uint32_t nsid = 77;

	FAILS(EEXIST, "exists", nvl_create_transport, CONFIG(transport, OPTIONS("trtype=TCP")));
	FAILS(EEXIST, "file", nvl_create_disk, RAM(.name = "file"));
	FAILS(EEXIST, NQN, nvl_create_subsystem, CONFIG(subsystem, .nqn = NQN));
	FAILS(EBUSY, NQN, nvl_delete_disk, "file");
	FAILS(ENODEV, "absent", nvl_delete_disk, "absent");
	FAILS(ENODEV, "absent", nvl_detach_controller, "absent");
	FAILS(ENODEV, NQN "2", nvl_delete_subsystem, NQN "2");
	FAILS(ENODEV, "absent", nvl_add_namespace, NQN, CONFIG(namespace, .bdev_name = "absent"), &nsid);
	HOLDS(nsid == 77);
	FAILS(ENOENT, "0", nvl_remove_namespace, NQN, 0);
}

static void refuse_json(void)
{
	char *result = huge;

	FAILS(ENOSYS, "no method 'nothing'", nvl_target_call, "nothing", NULL, &result);
	HOLDS(!result);
	FAILS(EINVAL, "line 2: not valid JSON", nvl_target_call, "bdev_get_bdevs", "{\n\"name\": \"file\",}",
	      NULL);
	FAILS(EINVAL, "duplicate key", nvl_target_call, "bdev_get_bdevs",
	      "{\"name\": \"a\", \"name\": \"file\"}", NULL);
	FAILS(EINVAL, "not UTF-8", nvl_target_call, "bdev_get_bdevs", "{\"name\": \"\xff\"}", NULL);
	FAILS(EINVAL, "must be an object", nvl_target_call, "bdev_get_bdevs", "[]", NULL);
	FAILS(EINVAL, "unexpected end of data", nvl_target_call, "bdev_get_bdevs", "", NULL);
	FAILS(EINVAL, "256 KiB", nvl_target_call, "bdev_get_bdevs", huge, NULL);
	FAILS(ENODEV, "absent", nvl_target_call, "bdev_get_bdevs", "{\"name\": \"absent\", \"timeout\": 20}",
	      NULL);
}

/* As a program from an older or a newer release would pass them. */
static void other_sizes(void)
{
	struct {
		struct nvl_disk_config known;
		uint64_t later;
	} newer = { *RAM(.name = "sized", OPTIONS("unread")), 1 };

	newer.known.size = 0;
	FAILS(EINVAL, "sizeof", nvl_create_disk, &newer.known);
	newer.known.size = sizeof(newer);
	FAILS(ENOTSUP, "does not have", nvl_create_disk, &newer.known);
	newer.known.size = offsetof(struct nvl_disk_config, options);
	WORKS(nvl_create_disk, &newer.known);
	WORKS(nvl_delete_disk, "sized");
}

static void mistakes(void)
{
	memset(huge, 'x', sizeof(huge) - 1);
	refuse_nulls();
	refuse_values();
	refuse_changes();
	refuse_json();
	other_sizes();
}

static void *churn(void *name)
{
	for (int i = 0; i < 10; i++) {
		WORKS(nvl_create_disk, RAM(.name = name));
		WORKS(nvl_target_call, "bdev_get_bdevs", NULL, NULL);
		WORKS(nvl_delete_disk, name);
	}
	return NULL;
}

static void *await_disk(void *params)
{
	WORKS(nvl_target_call, "bdev_get_bdevs", params, NULL);
	return NULL;
}

/* One more thread waits all the while for a disk that comes last, and must hold nobody up. */
static void threads(void)
{
	static char names[THREADS][2] = { "a", "b", "c", "d" };
	pthread_t thread[THREADS], waiter;

	HOLDS(!pthread_create(&waiter, NULL, await_disk, "{\"name\": \"last\", \"timeout\": 25000}"));
	for (int i = 0; i < THREADS; i++)
		HOLDS(!pthread_create(&thread[i], NULL, churn, names[i]));
	for (int i = 0; i < THREADS; i++)
		pthread_join(thread[i], NULL);
	WORKS(nvl_create_disk, RAM(.name = "last"));
	pthread_join(waiter, NULL);
	WORKS(nvl_delete_disk, "last");
}

static void answer(char *line)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} steps[] = {
		{ "start", start },
		{ "build", build },
		{ "tear_down", tear_down },
		{ "delete_subsystem", delete_subsystem },
		{ "open_up", open_up },
		{ "close_up", close_up },
		{ "read_only_file", read_only_file },
		{ "attach", attach },
		{ "detach", detach },
		{ "mistakes", mistakes },
		{ "threads", threads },
	};
	const char *name = strsep(&line, " \n");
	char *result = NULL;

	for (size_t i = 0; i < sizeof(steps) / sizeof(*steps); i++)
		if (!strcmp(name, steps[i].name)) {
			steps[i].run();
			puts("true");
			return;
		}
	WORKS(nvl_target_call, name, line, &result);
	puts(result);
	free(result);
}

int main(int argc, char **argv)
{
	struct nvl_target_opts opts = { sizeof(opts), .no_huge = true, .no_pci = true };
	char line[4096];
	bool found;

	if (argc != 5)
		return 2;
	opts.rpc_socket = *argv[1] ? argv[1] : NULL;
	/* Clients may only look, and that must not bind the program. */
	opts.rpcs_allowed = *argv[1] ? "framework_get_config,bdev_get_bdevs,nvmf_get_subsystems" : NULL;
	port = argv[3];
	disk_file = argv[4];
	HOLDS(!nvl_target_create(&opts, &target, &err));
	HOLDS(!*argv[2] || !nvl_target_use_state_file(target, argv[2], &found, &err));
	HOLDS(!opts.rpc_socket || !nvl_target_serve_rpc(target, &err));
	while (fgets(line, sizeof(line), stdin)) {
		answer(line);
		fflush(stdout);
	}
	HOLDS(!nvl_target_destroy(target, &err));
	return 0;
}
