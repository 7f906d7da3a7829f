#include "disk_rig.h"

#include "bdev/qos.h"
#include "unit.h"
#include "util/clock.h"

struct rig rig;

struct call {
	void (*function)(void *arg);
	void *arg;
	bool has_returned;
};

static void perform(struct nvl_bdev_io *io, uint16_t status)
{
	if (!status && io->op == NVL_BDEV_READ)
		memcpy(io->data, rig.bytes + io->offset, io->len);
	if (!status && io->op == NVL_BDEV_WRITE)
		memcpy(rig.bytes + io->offset, io->data, io->len);
	nvl_bdev_complete(io, status);
}

static void hold(struct nvl_bdev_io *io)
{
	rig.submitted++;
	if (rig.completes_at_once)
		perform(io, NVL_SC_SUCCESS);
	else
		nvl_list_append(&rig.held, &io->link);
}

static int open_disk(NVL_UNUSED struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	return 0;
}

static const struct nvl_bdev_driver driver = { .name = "rig",
					       .size = sizeof(struct nvl_bdev),
					       .channel_size = sizeof(struct nvl_bdev_channel),
					       .open = open_disk,
					       .submit = hold };

bool rig_open(bool has_cache, uint8_t lacks)
{
	struct nvl_cores cores = { .count = RIG_REACTORS };
	struct nvl_bdev_opts opts = { .name = "rig",
				      .num_blocks = RIG_BYTES / RIG_BLOCK,
				      .block_size = RIG_BLOCK };

	memset(&rig, 0, sizeof(rig));
	nvl_list_init(&rig.held);
	for (unsigned i = 0; i < RIG_REACTORS; i++)
		CPU_SET(0, &cores.core[i].cpus);

	int rc = nvl_reactors_create(&rig.reactors, &cores, NULL);

	rig.disk = rc ? NULL : nvl_bdev_new(&driver, &opts, &rig.reactors);
	if (!rig.disk)
		return false;
	rig.disk->has_cache = has_cache;
	rig.disk->lacks = lacks;
	/* No write is to become slow because the machine is. */
	rig.disk->ranges->order->review_period = 3600 * SEC;
	return !nvl_bdev_open(rig.disk, NULL);
}

void rig_close(void)
{
	rig_settle();
	CHECK(!rig.disk->ranges->order->entry_count);
	rig_destroy(rig.disk);
	for (unsigned i = 0; i < RIG_REACTORS; i++) {
		const struct nvl_reactor *reactor = rig.reactors.at[i];

		CHECK(!reactor->disk_ios && !reactor->timers.first &&
		      !nvl_pool_buffers_in_use(&reactor->pool));
	}
	nvl_reactors_destroy(&rig.reactors);
}

void rig_settle(void)
{
	for (unsigned turn = 0; turn < 4 * RIG_REACTORS * RIG_REACTORS; turn++)
		nvl_reactor_turn(rig.reactors.at[turn % RIG_REACTORS]);
}

static void *run_call(void *arg)
{
	struct call *call = arg;

	call->function(call->arg);
	nvl_store(call->has_returned, true);
	return NULL;
}

void rig_run_blocking(void (*function)(void *arg), void *arg)
{
	struct call call = { function, arg };
	pthread_t thread;

	pthread_create(&thread, NULL, run_call, &call);
	while (!nvl_load(call.has_returned)) {
		rig_settle();
		nvl_clock_sleep(50 * USEC);
	}
	pthread_join(thread, NULL);
}

struct nvl_bdev *rig_stack(const struct nvl_bdev_driver *kind, struct nvl_bdev *lower)
{
	struct nvl_bdev_opts opts = { .name = "stacked", .latency_us[NVL_AVG_WRITE] = NVL_LATENCY_MAX_US };
	struct nvl_bdev *bdev = nvl_bdev_new(kind, &opts, &rig.reactors);

	CHECK(!nvl_bdev_add_lower(bdev, lower, false, NULL));
	CHECK(!nvl_bdev_open(bdev, NULL));
	return bdev;
}

static void destroy(void *bdev)
{
	nvl_bdev_destroy(bdev);
}

void rig_destroy(struct nvl_bdev *bdev)
{
	CHECK(!nvl_bdev_in_flight(bdev));
	rig_run_blocking(destroy, bdev);
}

struct limit {
	struct nvl_bdev *bdev;
	uint64_t rates[NVL_QOS_LIMITS];
};

static void set_limit(void *arg)
{
	struct limit *limit = arg;

	nvl_qos_set(limit->bdev, limit->rates, NULL);
}

void rig_limit(struct nvl_bdev *bdev, uint64_t ios_per_second)
{
	rig_run_blocking(set_limit, &(struct limit){ bdev, { [NVL_QOS_IOS] = ios_per_second } });
	rig_settle();
}

static void count_end(struct nvl_bdev_io *io)
{
	nvl_container_of(io, struct probe, io)->ends++;
}

void rig_submit(struct nvl_bdev *bdev, struct probe *probe, struct nvl_bdev_io io)
{
	*probe = (struct probe){ .io = io };
	probe->io.done = count_end;
	nvl_bdev_submit(bdev->channel[0], &probe->io);
}

struct nvl_bdev_io *rig_held(void)
{
	return nvl_list_first(&rig.held, struct nvl_bdev_io, link);
}

void rig_complete(uint16_t status)
{
	struct nvl_bdev_io *io = rig_held();

	REQUIRE(io);
	nvl_list_remove(&io->link);
	perform(io, status);
	rig_settle();
}
