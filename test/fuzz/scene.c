#include "scene.h"

#include "wire.h"

#include "bdev/faults.h"
#include "bdev/stripes.h"
#include "util/text.h"

#define SLOW_DISK_US 20000
#define HIDEABLE_NSID 3
/* One command can be a chain of this many steps on the slow disk. */
#define CHAIN_MAX (NVL_DSM_MAX_RANGES + 8)

enum option {
	SHALLOW_QUEUES = 1 << 0,
	SMALL_TRANSFERS = 1 << 1,
	SMALL_BUDGET = 1 << 2,
	FEW_CONTROLLERS = 1 << 3,
	NO_C2H_SUCCESS = 1 << 4,
	FEWER_COMMANDS = 1 << 5,
	RETRY_DELAYS = 1 << 6,
	FILTERED_DISCOVERY = 1 << 7,
};

enum disturbance {
	TOGGLE_NS,
	TOGGLE_HOST,
	TOGGLE_LISTENER,
	INJECT_FAULT,
	RESIZE,
	DELETE,
	CONTEND,
	SET_ANA,
	TOGGLE_VISIBLE,
	DISTURBANCES
};

/* In the order of their namespaces. */
static const char *const disk_names[] = { "ram", "null", "slow", "faulty" };
static const struct nvl_listen_address addresses[] = {
	{ .trtype = "tcp", .traddr = "127.0.0.1", .trsvcid = "4420" },
	{ .trtype = "tcp", .traddr = "0.0.0.0", .trsvcid = "4421" },
};

static struct nvl_target *target;
static struct nvl_error err;
static unsigned contended_locks;

#define MUST(call) REQUIRE(!(call), "%s failed: %s", #call, err.message)

/* With one thread, a RAM disk's blocks would otherwise never be busy. */
REPLACE(nvl_stripes_lock);
KEEP_REAL(nvl_stripes_lock);
bool fake_nvl_stripes_lock(struct nvl_stripes *stripes, uint64_t offset, uint64_t len, bool write,
			   unsigned *held)
{
	if (!contended_locks)
		return real_nvl_stripes_lock(stripes, offset, len, write, held);
	contended_locks--;
	return false;
}

static const struct nvl_host_keys no_keys;

static void create_disk(const struct nvl_bdev_driver *driver, const char *name, const char *lower,
			uint64_t blocks, uint32_t block_size)
{
	struct nvl_bdev_opts opts = { .num_blocks = blocks,
				      .block_size = block_size,
				      .physical_block_size = 4096,
				      .latency_us = { SLOW_DISK_US, SLOW_DISK_US } };
	struct nvl_bdev *bdev;

	NVL_TEXT_COPY(opts.name, name);
	NVL_TEXT_COPY(opts.base_bdev_name, lower);
	MUST(nvl_target_create_bdev(target, driver, &opts, &bdev, &err));
}

static void create_transport(uint8_t options)
{
	struct nvl_transport_args opts = { 0 };

	nvl_params_set_defaults(nvl_transport_params, &opts);
	NVL_TEXT_COPY(opts.trtype, "tcp");
	if (options & SHALLOW_QUEUES)
		opts.common.max_queue_depth = opts.common.max_aq_depth = 4;
	if (options & SMALL_TRANSFERS) {
		opts.common.max_io_size = 8 * KIB;
		opts.common.in_capsule_data_size = 512;
	}
	if (options & FEW_CONTROLLERS) {
		opts.common.max_controllers = 3;
		opts.common.max_connections = 5;
	}
	if (options & FEWER_COMMANDS)
		opts.common.masked_oncs = NVL_MASK_COMPARE | NVL_MASK_DSM | NVL_MASK_WRITE_ZEROES;
	opts.tcp.c2h_success = !(options & NO_C2H_SUCCESS);
	MUST(nvl_target_create_transport(target, &opts, &err));
}

static struct nvl_subsystem *create_subsystem(const char *nqn, uint8_t options)
{
	struct nvl_subsystem_opts opts = { 0 };

	nvl_params_set_defaults(nvl_subsystem_params, &opts);
	NVL_TEXT_COPY(opts.nqn, nqn);
	opts.max_namespaces = NVL_COUNT(disk_names) + 1;
	opts.ana_reporting = !(options & FEWER_COMMANDS);
	if (options & FEW_CONTROLLERS)
		opts.max_cntlid = 2;
	MUST(nvl_subsystem_create(target->nvmf, &opts, &err));
	return nvl_subsystem_find(target->nvmf, nqn);
}

static int add_namespace(struct nvl_subsystem *subsystem, uint32_t nsid)
{
	struct nvl_ns_opts opts = { .nsid = nsid,
				    .eui64 = { nsid == 1 },
				    .no_auto_visible = nsid == HIDEABLE_NSID };

	NVL_TEXT_COPY(opts.bdev_name, disk_names[nsid - 1]);
	NVL_TEXT_COPY(opts.ptpl_file, nsid == 1 ? "reservations" : "");

	int rc = nvl_ns_find(subsystem, nsid) ? -EEXIST
					      : nvl_target_add_ns(target, subsystem, &opts, NULL, &err);

	if (!rc && opts.no_auto_visible)
		MUST(nvl_ns_add_host(subsystem, nvl_ns_find(subsystem, nsid), SCENE_HOST, &err));
	return rc;
}

void scene_open(uint8_t options)
{
	target = machine_boot(0);
	contended_locks = 0;
	target->settings.sockets.default_kind = NVL_SOCK_POSIX;
	target->settings.sockets.opts[NVL_SOCK_POSIX].enable_placement_id = NVL_PLACE_BY_CPU;
	target->settings.retry_delays[0] = !!(options & RETRY_DELAYS);
	if (options & FILTERED_DISCOVERY)
		target->settings.discovery_filter =
			NVL_MATCH_TRANSPORT | NVL_MATCH_ADDRESS | NVL_MATCH_SERVICE;
	for (unsigned i = 0; options & SMALL_BUDGET && i < REACTORS; i++)
		target->reactors.at[i]->pool.budget.limit = 64 * KIB;
	nvl_target_begin(target);
	MUST(nvl_target_start_serving(target, &err));
	create_transport(options);
	create_disk(&nvl_malloc_driver, "ram", "", 128, 512);
	create_disk(&nvl_null_driver, "null", "", UINT64_C(1) << 40, 4096);
	create_disk(&nvl_null_driver, "under slow", "", 4096, 512);
	nvl_target_find_bdev(target, "under slow", NULL)->alignment = 512; /* as for direct I/O */
	create_disk(&nvl_delay_driver, "slow", "under slow", 0, 0);
	create_disk(&nvl_null_driver, "under faulty", "", 4096, 512);
	create_disk(&nvl_error_driver, "faulty", "under faulty", 0, 0);

	struct nvl_subsystem *subsystem = create_subsystem(SCENE_NQN, options);

	MUST(nvl_subsystem_add_host(subsystem, SCENE_HOST, &no_keys, &err));
	for (uint32_t nsid = 1; nsid <= NVL_COUNT(disk_names); nsid++)
		MUST(add_namespace(subsystem, nsid));
	MUST(nvl_target_add_listener(target, subsystem, &addresses[0], NULL, &err));
	MUST(nvl_target_add_listener(target, target->nvmf->discovery, &addresses[1], NULL, &err));
	create_subsystem(SCENE_CLOSED_NQN, options);
	nvl_target_end(target);
}

static void inject_fault(uint32_t io_type, uint32_t error_type)
{
	struct nvl_fault fault = { .io_type = io_type,
				   .error_type = error_type,
				   .num = 2,
				   .nvme_sct = NVL_SC_TYPE_MEDIA >> 8,
				   .nvme_sc = (uint8_t)NVL_SC_READ_ERROR,
				   .corrupt_value = 1 };

	MUST(nvl_fault_inject(nvl_target_find_bdev(target, "faulty", NULL), &fault, &err));
}

static void set_ana_state(struct nvl_subsystem *subsystem, struct nvl_listener *listener, uint32_t group,
			  uint32_t state)
{
	uint8_t others[NVL_ANA_GROUPS_MAX] = { 0 };

	if (group) {
		memcpy(others, listener->ana_states, subsystem->ana_groups);
		others[group - 1] = 0;
	}
	nvl_ana_set_states(subsystem, listener, state, others);
}

/* Bits 0 and 1 choose the namespace, 2 and 3 the state or else a change of group, and the rest the group. */
static void set_ana(struct nvl_subsystem *subsystem, struct nvl_ns *ns, uint8_t detail)
{
	uint32_t state = detail >> 2 & 3, group = detail >> 4;
	struct nvl_listener *listener;

	if (!subsystem->ana_groups || group > subsystem->ana_groups)
		return;
	if (!state && ns && group)
		nvl_ana_set_group(subsystem, ns, group);
	else if (state && !nvl_target_find_listener(target, subsystem, &addresses[0], &listener, &err))
		set_ana_state(subsystem, listener, group, state);
}

/* Any of these may fail, as they do for an admin while a disk holds I/O. */
static void change(struct nvl_subsystem *subsystem, enum disturbance what, uint8_t detail)
{
	uint32_t nsid = detail % NVL_COUNT(disk_names) + 1;
	const char *host = detail & 1 ? SCENE_OTHER_HOST : SCENE_HOST;
	const struct nvl_listen_address *address = &addresses[detail & 1];
	struct nvl_ns *ns = nvl_ns_find(subsystem, nsid);

	if (what == TOGGLE_NS && add_namespace(subsystem, nsid))
		nvl_target_remove_ns(target, subsystem, nsid, NVL_DRAIN_TIMEOUT, &err);
	else if (what == TOGGLE_HOST && nvl_subsystem_find_host(subsystem, host))
		nvl_target_remove_host(target, subsystem, host, SEC, &err);
	else if (what == TOGGLE_HOST)
		nvl_subsystem_add_host(subsystem, host, &no_keys, &err);
	else if (what == TOGGLE_LISTENER && nvl_target_add_listener(target, subsystem, address, NULL, &err))
		nvl_target_remove_listener(target, subsystem, address, &err);
	else if (what == RESIZE)
		nvl_target_resize_bdev(target, nvl_target_find_bdev(target, "null", NULL), detail + 1U);
	else if (what == SET_ANA)
		set_ana(subsystem, ns, detail);
	else if (what == TOGGLE_VISIBLE && ns && nvl_hosts_find(&ns->hosts, host))
		nvl_ns_remove_host(subsystem, ns, host);
	else if (what == TOGGLE_VISIBLE && ns && ns->opts.no_auto_visible)
		nvl_ns_add_host(subsystem, ns, host, &err);
	else if (what == DELETE)
		nvl_target_delete_subsystem(target, SCENE_NQN, NVL_DRAIN_TIMEOUT, &err);
}

void scene_disturb(uint8_t what, uint8_t detail)
{
	struct nvl_subsystem *subsystem = nvl_subsystem_find(target->nvmf, SCENE_NQN);

	nvl_target_begin(target);
	if (what % DISTURBANCES == INJECT_FAULT)
		inject_fault((detail & 0xf) % (NVL_FAULT_CLEAR + 1),
			     (detail >> 4) % (NVL_FAULT_NO_MEMORY + 1));
	else if (what % DISTURBANCES == CONTEND)
		contended_locks = detail % 8;
	else if (subsystem)
		change(subsystem, what % DISTURBANCES, detail);
	nvl_target_end(target);
}

void scene_give_keys(unsigned how)
{
	struct nvl_subsystem *subsystem = nvl_subsystem_find(target->nvmf, SCENE_NQN);
	struct nvl_key *key = nvl_key_new("key", "/key"), *missing = nvl_key_new("missing", "/missing");
	struct nvl_host_keys keys = { .dhchap_key = how & 4 ? missing : key,
				      .dhchap_ctrlr_key = how & 2 ? NULL : key };

	MUST(nvl_key_read(key, &err));
	nvl_target_begin(target);
	target->nvmf->dhchap_dhgroups = SCENE_GROUPS;
	if (how & 1) {
		MUST(nvl_target_remove_host(target, subsystem, SCENE_HOST, SEC, &err));
		MUST(nvl_subsystem_add_host(subsystem, SCENE_HOST, &keys, &err));
	} else {
		nvl_subsystem_set_keys(subsystem, nvl_subsystem_find_host(subsystem, SCENE_HOST), &keys);
	}
	nvl_target_end(target);
	nvl_key_drop(key);
	nvl_key_drop(missing);
}

static bool disks_are_busy(void)
{
	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link)
		if (nvl_bdev_in_flight(bdev))
			return true;
	return false;
}

void scene_drain_disks(void)
{
	inject_fault(NVL_FAULT_CLEAR, 0);
	machine_settle();
	for (unsigned waits = 0; disks_are_busy(); waits++) {
		REQUIRE(waits < CHAIN_MAX * CHAIN_MAX, "a disk never finishes");
		machine_wait(SLOW_DISK_US * USEC);
	}
}

static void check_nobody_is_left(void)
{

	const struct nvl_transport *tcp = target->transports[NVL_TRTYPE_TCP].base;

	REQUIRE(!tcp->connections, "%u connections are left", tcp->connections);
	REQUIRE(!tcp->controllers, "%u controllers are counted", tcp->controllers);
	nvl_list_for_each(subsystem, &target->nvmf->subsystems, struct nvl_subsystem, link)
		REQUIRE(nvl_list_empty(&subsystem->ctrlrs), "%s still has a controller or a write",
			subsystem->opts.nqn);
	for (const struct nvl_poll_group *group = target->nvmf->groups;
	     group < target->nvmf->groups + REACTORS; group++)
		REQUIRE(!group->connections && !group->admin_qpairs && !group->io_qpairs &&
				!group->reactor->disk_ios,
			"reactor %u still counts a queue or an I/O", group->reactor->index);
	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link)
		for (unsigned i = 0; i < REACTORS; i++)
			REQUIRE(nvl_list_empty(&bdev->ranges->shards[i].writes),
				"reactor %u still lists a write to %s", i, bdev->opts.name);
}

void scene_close(bool hosts_leave)
{
	if (hosts_leave) {
		wires_hang_up();
		scene_drain_disks();
		check_nobody_is_left();
	} else {
		inject_fault(NVL_FAULT_CLEAR, 0);
	}
	machine_halt();
	wires_destroy();
}
