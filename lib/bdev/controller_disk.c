/* A controller's namespace as a bdev. */
#include "bdev/controller.h"

#include "bdev/handover.h"
#include "nvme/handover.h"

#include <stdio.h>

struct controller_disk {
	struct nvl_bdev base;
	struct nvl_controller *controller;
	struct nvl_nvme_ns *ns;
	struct nvl_nvme_watcher watcher;
	/* As they were when an upgrade began. */
	bool is_preparing;
	uint64_t written;
	unsigned losses;
	bool has_extensions;
};

struct controller_channel {
	struct nvl_bdev_channel base;
	struct nvl_reactor *runner; /* another reactor, if this one has no queue */
	struct route {
		struct nvl_controller_lane *first;
		unsigned count, stride, turn;
	} routes[2]; /* for reads, and for the rest */
	struct nvl_nvme_ns *ns;
};

_Static_assert(sizeof(struct nvl_nvme_io) <= sizeof(((struct nvl_bdev_io *)0)->scratch), "it lives there");

static struct controller_channel *channel_of(const struct nvl_bdev_io *io)
{
	return nvl_container_of(io->channel, struct controller_channel, base);
}

/* Only a status about the data or the path means anything to our host: the rest is between the drive and us.
 */
static uint16_t status_for_host(const struct nvl_nvme_io *io, const struct nvl_bdev *bdev)
{
	uint16_t status = io->status, code = status & NVL_SC_MASK;

	if (!code || (code & NVL_SC_TYPE_MASK) == NVL_SC_TYPE_MEDIA || code == NVL_SC_WRITE_PROTECTED ||
	    code == NVL_SC_LBA_OUT_OF_RANGE || code == NVL_SC_CAPACITY_EXCEEDED || code == NVL_SC_PATH_ERROR)
		return status & (NVL_SC_MASK | NVL_SC_DNR);
	if (io->opcode == NVL_OPC_COMPARE && (code == NVL_SC_ATOMIC_UNIT || code == NVL_SC_INVALID_FIELD))
		return code | NVL_SC_DNR;
	if (code == NVL_SC_TAKEN_OVER && nvl_container_of(bdev, struct controller_disk, base)->has_extensions)
		return NVL_BDEV_TAKEN;
	return NVL_SC_INTERNAL | (status & NVL_SC_DNR);
}

static void finish(struct nvl_nvme_io *nvme_io)
{
	struct nvl_bdev_io *io = nvl_container_of(nvme_io, struct nvl_bdev_io, scratch);

	io->status = status_for_host(nvme_io, io->channel->bdev);
	if (likely(channel_of(io)->runner == io->channel->reactor))
		nvl_bdev_complete(io, io->status);
	else
		nvl_bdev_complete_from_afar(io);
}

static struct nvl_controller_lane *next_lane(struct route *route)
{
	return likely(route->count == 1)
		       ? route->first
		       : route->first + (size_t)(route->turn++ % route->count) * route->stride;
}

static void start_on_lane(struct nvl_bdev_io *io)
{
	static const uint8_t opcodes[] = { [NVL_BDEV_READ] = NVL_OPC_READ,
					   [NVL_BDEV_WRITE] = NVL_OPC_WRITE,
					   [NVL_BDEV_UNMAP] = NVL_OPC_DSM,
					   [NVL_BDEV_ZERO] = NVL_OPC_WRITE_ZEROES,
					   [NVL_BDEV_FLUSH] = NVL_OPC_FLUSH };
	struct controller_channel *channel = channel_of(io);
	struct nvl_controller_lane *lane = next_lane(&channel->routes[io->op != NVL_BDEV_READ]);
	struct nvl_nvme_io *nvme_io = (struct nvl_nvme_io *)io->scratch;

	*nvme_io = (struct nvl_nvme_io){
		.ns = channel->ns,
		.done = finish,
		.lba = io->offset >> channel->ns->block_shift,
		.blocks = io->len >> channel->ns->block_shift,
		.data = io->data,
		.opcode = opcodes[io->op],
		.control = (io->flags & NVL_BDEV_FUA ? NVL_RW_FUA : 0) |
			   (io->flags & NVL_BDEV_DEALLOCATE ? NVL_RW_DEALLOCATE : 0),
	};
	if (unlikely(io->flags & NVL_BDEV_IF_EQUAL))
		nvme_io->opcode = NVL_OPC_COMPARE;
	nvl_nvme_submit(lane->queue, nvme_io, lane->reactor->now);
	nvl_poller_start(lane->reactor, &lane->poller);
	if (likely(lane->queue->ctrlr->opts.delay_cmd_submit))
		nvl_defer(lane->reactor, &lane->doorbell);
	else
		nvl_nvme_ring(lane->queue);
}

static void start_for_another_reactor(struct nvl_msg *msg)
{
	start_on_lane(nvl_container_of(msg, struct nvl_bdev_io, msg));
}

static void controller_submit(struct nvl_bdev_io *io)
{
	struct nvl_reactor *runner = channel_of(io)->runner;

	if (likely(runner == io->channel->reactor))
		start_on_lane(io);
	else
		nvl_post(runner, &io->msg, start_for_another_reactor);
}

static void take_health(struct controller_disk *disk)
{
	struct nvl_nvme_logs logs;

	nvl_nvme_get_logs(disk->controller->ctrlr, &logs);

	struct nvl_health health = nvl_health_of_page(&logs.smart);

	nvl_bdev_set_health(&disk->base, &health);
}

static void pass_news_on(struct nvl_nvme_watcher *watcher, enum nvl_nvme_news news)
{
	struct nvl_bdev *bdev = &nvl_container_of(watcher, struct controller_disk, watcher)->base;

	if (news == NVL_NVME_HEALTH)
		take_health(nvl_container_of(watcher, struct controller_disk, watcher));
	else if (news == NVL_NVME_LOST_WRITES)
		nvl_bdev_report_lost_writes(bdev);
	else
		nvl_bdev_set_availability(bdev, news == NVL_NVME_AVAILABLE ? NVL_BDEV_BACK : NVL_BDEV_GONE);
}

static int controller_open(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	struct controller_disk *disk = nvl_container_of(bdev, struct controller_disk, base);
	const struct controller_disk *wanted = bdev->context;
	const struct nvl_nvme_ctrlr *ctrlr = wanted->controller->ctrlr;
	struct nvl_nvme_ns *ns = wanted->ns;
	char uuid[NVL_UUID_TEXT_SIZE];

	bdev->context = NULL;
	disk->controller = wanted->controller;
	disk->ns = ns;
	disk->has_extensions = nvl_load(ctrlr->id.has_extensions);
	bdev->blocks = ns->blocks;
	bdev->block_size = 1U << ns->block_shift;
	bdev->physical_block_size = ns->physical_block_size;
	bdev->atomic_write_size = ns->atomic_write_size;
	bdev->discard_granularity = ns->discard_granularity;
	bdev->alignment = 4;
	bdev->read_only = ns->read_only;
	bdev->has_cache = ctrlr->id.has_cache;
	bdev->unmapped_reads_zero = ns->unmapped_reads_zero && ctrlr->id.oncs & NVL_ONCS_DSM;
	bdev->is_remote = ctrlr->subnqn[0];
	bdev->has_other_hosts = ns->has_other_hosts;
	bdev->writes_if_equal = ns->has_other_hosts && nvl_nvme_takes_pairs(ctrlr, ns);
	bdev->node = ctrlr->node;
	nvl_uuid_format(&ns->uuid, uuid);
	/* Some models give every drive the same identifier. Hosts store the result: these texts are fixed. */
	if (ctrlr->subnqn[0])
		nvl_uuid_derive(&bdev->uuid, "nvlane remote %s %u %s", ctrlr->subnqn, ns->nsid, uuid);
	else
		nvl_uuid_derive(&bdev->uuid, "nvlane drive %04x %s %s %u %s", ctrlr->id.vendor,
				ctrlr->id.model, ctrlr->id.serial, ns->nsid, uuid);
	ns->steering = (struct nvl_nvme_steering){ 0 };
	nvl_controller_steer_bdev(bdev, &(struct nvl_multipath_opts){ 0 });
	disk->watcher.notify = pass_news_on;
	nvl_nvme_watch(disk->controller->ctrlr, ns, &disk->watcher);
	return 0;
}

static int controller_close(struct nvl_bdev *bdev)
{
	nvl_nvme_watch(nvl_controller_of(bdev)->ctrlr, nvl_controller_ns_of(bdev), NULL);
	return 0;
}

static void controller_open_channel(struct nvl_bdev_channel *base)
{
	struct controller_channel *channel = nvl_container_of(base, struct controller_channel, base);
	struct nvl_controller *controller = nvl_controller_of(base->bdev);
	unsigned queues = controller->ctrlr->queue_count, stride = controller->user_count, first = 0;

	while (first < stride && controller->users[first] != base->reactor)
		first++;
	if (first >= NVL_MIN(stride, queues))
		/* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a drive has a user and a queue */
		first = base->reactor->index % NVL_MIN(stride, queues);

	unsigned own = (queues - first + stride - 1) / stride;
	unsigned for_writes = controller->opts.separate_write_queues ? own / 2 : 0;

	channel->routes[0] = channel->routes[1] =
		(struct route){ &controller->lane[first], own - for_writes, stride };
	if (for_writes)
		channel->routes[1] = (struct route){ &controller->lane[first + (own - for_writes) * stride],
						     for_writes, stride };
	channel->runner = controller->lane[first].reactor;
	channel->ns = nvl_controller_ns_of(base->bdev);
}

const char *nvl_path_address(const struct nvl_controller_opts *opts, char text[NVL_PATH_ADDRESS_SIZE])
{
	snprintf(text, NVL_PATH_ADDRESS_SIZE, "%s %s %s %s", opts->trtype, opts->at.traddr, opts->at.trsvcid,
		 opts->at.hostaddr);
	return text;
}

/* A flush while hosts are still served leaves little for the one in the pause. */
static int controller_prepare(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	struct controller_disk *disk = nvl_container_of(bdev, struct controller_disk, base);

	if (!disk->is_preparing) {
		disk->written = nvl_load(disk->ns->cache.written);
		disk->losses = nvl_load(disk->ns->cache.losses);
	}
	disk->is_preparing = true;
	if (nvl_load(bdev->is_gone))
		return 0;
	return nvl_nvme_poll_flush(disk->controller->ctrlr, disk->ns, disk->written) ? 0 : -EINPROGRESS;
}

/* A redundant disk keeps its own account of what a lost member may lack. */
/* NOLINTNEXTLINE(misc-no-recursion): no deeper than NVL_BDEV_HEIGHT_MAX */
static bool is_relied_on(const struct nvl_bdev *bdev)
{
	nvl_list_for_each(user, &bdev->users, struct nvl_bdev_user, link) {
		const struct nvl_bdev *upper =
			user->type == NVL_USER_DISK
				? nvl_container_of(user, struct nvl_bdev_edge, user)->upper
				: NULL;

		if (!upper || (!upper->is_redundant && is_relied_on(upper)))
			return true;
	}
	return false;
}

/* The next program could not tell whether writes that are not flushed now are still there. And the disks
 * above have paused, so they can no longer deal with a loss. */
static int controller_release(struct nvl_bdev *bdev, NVL_UNUSED uint64_t deadline, struct nvl_error *err)
{
	struct controller_disk *disk = nvl_container_of(bdev, struct controller_disk, base);
	bool is_gone = nvl_load(bdev->is_gone);

	if (is_gone && !is_relied_on(bdev))
		return 0;

	bool is_flushed =
		nvl_nvme_poll_flush(disk->controller->ctrlr, disk->ns, nvl_load(disk->ns->cache.written));

	if (!is_flushed && is_gone)
		return nvl_fail(err, EHOSTUNREACH,
				"it is away with writes that are not flushed; wait until it is back, or stop "
				"using it");
	if (!is_flushed)
		return nvl_fail(err, EINPROGRESS, "its controller has not answered a Flush");
	if (nvl_load(disk->ns->cache.losses) != disk->losses)
		return nvl_fail(err, EIO, "it has just lost writes; repeat the call");
	return 0;
}

static void controller_resume(struct nvl_bdev *bdev)
{
	nvl_container_of(bdev, struct controller_disk, base)->is_preparing = false;
}

static void controller_save(struct nvl_bdev *bdev, struct nvl_writer *writer)
{
	const struct nvl_nvme_cache *cache = &nvl_controller_ns_of(bdev)->cache;
	char address[NVL_PATH_ADDRESS_SIZE];

	if (nvl_load(cache->losses) != nvl_load(cache->losses_reported))
		nvl_save_bool(writer, "lost_writes", true);
	nvl_list_for_each(path, &nvl_controller_of(bdev)->paths, struct nvl_controller, link)
		if (nvl_nvme_is_preferred_path(path->ctrlr, nvl_controller_ns_of(bdev)))
			nvl_save_text(writer, "preferred_path", nvl_path_address(&path->opts, address));
}

static void controller_restore(struct nvl_bdev *bdev, struct nvl_reader saved)
{
	if (nvl_saved_bool(saved, "lost_writes"))
		nvl_atomic_add(nvl_controller_ns_of(bdev)->cache.losses, 1);
}

static const struct nvl_bdev_handover controller_handover = {
	.prepare = controller_prepare,
	.release = controller_release,
	.resume = controller_resume,
	.save = controller_save,
	.restore = controller_restore,
};

static const struct nvl_bdev_driver controller_driver = {
	.name = "nvme",
	.product = "NVMe disk",
	.size = sizeof(struct controller_disk),
	.channel_size = sizeof(struct controller_channel),
	.handover = &controller_handover,
	.open = controller_open,
	.open_channel = controller_open_channel,
	.close = controller_close,
	.submit = controller_submit,
};

struct nvl_controller *nvl_controller_of(const struct nvl_bdev *bdev)
{
	return bdev->driver == &controller_driver
		       ? nvl_container_of(bdev, struct controller_disk, base)->controller
		       : NULL;
}

struct nvl_nvme_ns *nvl_controller_ns_of(const struct nvl_bdev *bdev)
{
	return nvl_load(nvl_container_of(bdev, struct controller_disk, base)->ns);
}

void nvl_controller_steer_bdev(struct nvl_bdev *bdev, const struct nvl_multipath_opts *opts)
{
	const struct controller_disk *disk = nvl_container_of(bdev, struct controller_disk, base);
	struct nvl_multipath_opts all = *opts;
	enum nvl_nvme_selector selector = NVL_SELECT_ACTIVE;

	nvl_multipath_opts_inherit(&all, &disk->controller->opts.multipath_opts);
	nvl_multipath_opts_inherit(&all, &disk->controller->env->nvme_opts->multipath_opts);
	if (!strcmp(all.policy, "active_active"))
		selector = strcmp(all.selector, "queue_depth") ? NVL_SELECT_IN_TURN : NVL_SELECT_LEAST_BUSY;
	nvl_nvme_steer(disk->ns, selector, all.min_io ?: 1);
}

static struct controller_disk *disk_watching(const struct nvl_nvme_ns *ns)
{
	return ns->care.watcher ? nvl_container_of(ns->care.watcher, struct controller_disk, watcher) : NULL;
}

void nvl_controller_redirect_channels(struct nvl_nvme_ns *ns, const struct nvl_reactor *runner)
{
	const struct controller_disk *disk = disk_watching(ns);

	for (unsigned i = 0; disk && i < disk->base.reactors->count; i++) {
		struct controller_channel *channel =
			nvl_container_of(disk->base.channel[i], struct controller_channel, base);

		if (channel->runner == runner)
			channel->ns = ns;
	}
}

void nvl_controller_redirect_bdev(struct nvl_nvme_ns *ns)
{
	if (disk_watching(ns))
		nvl_store(disk_watching(ns)->ns, ns);
}

int nvl_controller_create_bdev(struct nvl_controller *controller, struct nvl_nvme_ns *ns,
			       struct nvl_bdev **out, struct nvl_error *err)
{
	struct controller_disk wanted = { .controller = controller, .ns = ns };

	snprintf(wanted.base.opts.name, sizeof(wanted.base.opts.name), "%sn%u", controller->opts.name,
		 ns->nsid);
	return nvl_bdev_create(&controller_driver, &wanted.base.opts, &wanted, controller->env->reactors, out,
			       err);
}
