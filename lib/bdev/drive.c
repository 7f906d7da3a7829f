#include "bdev/drive.h"

#include "util/log.h"

#include <stdio.h>
#include <stdlib.h>

#define OPT(kind, field, ...) NVL_PARAM(kind, struct nvl_drive_opts, field, __VA_ARGS__)
#define FABRICS "Concerns remote controllers"

const struct nvl_param nvl_drive_params[] = {
	OPT(TEXT, name, .flags = NVL_REQUIRED, .cli = "-b",
	    .help = "Its name; namespace N becomes the bdev NAMEnN"),
	OPT(TEXT, trtype, .flags = NVL_REQUIRED, .cli = "-t", .help = "Transport: pcie"),
	OPT(TEXT, traddr, .flags = NVL_REQUIRED, .cli = "-a", .help = "PCI address"),
	OPT(UINT, num_io_queues, .flags = NVL_SAVE_IF_SET,
	    .help = "The most I/O queues to use; 0 for one a reactor"),
	OPT(BOOL, avoid_write_zeroes, .flags = NVL_SAVE_IF_SET,
	    .help = "Zero blocks with plain writes, for a drive whose Write Zeroes is faulty"),
	NVL_REFUSED(BOOL, "prchk_reftag", .cli = "-r", .help = "Blocks have no protection information"),
	NVL_REFUSED(BOOL, "prchk_guard", .cli = "-g", .help = "Blocks have no protection information"),
	NVL_IGNORED(BOOL, "allow_unrecognized_csi", .cli = "-U",
		    .help = "Only plain block namespaces are used"),
	NVL_IGNORED(UINT, "max_bdevs", .cli = "-m", .help = "Every namespace, up to 1,024, becomes a bdev"),
	NVL_IGNORED(TEXT, "adrfam", .cli = "-f", .help = FABRICS),
	NVL_IGNORED(TEXT, "trsvcid", .cli = "-s", .help = FABRICS),
	NVL_IGNORED(TEXT, "priority", .cli = "-p", .help = FABRICS),
	NVL_IGNORED(TEXT, "subnqn", .cli = "-n", .help = FABRICS),
	NVL_IGNORED(TEXT, "hostnqn", .cli = "-q", .help = FABRICS),
	NVL_IGNORED(TEXT, "hostaddr", .cli = "-i", .help = FABRICS),
	NVL_IGNORED(TEXT, "hostsvcid", .cli = "-c", .help = FABRICS),
	NVL_IGNORED(BOOL, "hdgst", .cli = "-e", .help = FABRICS),
	NVL_IGNORED(BOOL, "ddgst", .cli = "-d", .help = FABRICS),
	NVL_IGNORED(BOOL, "disable_sq_flow_control", .help = FABRICS),
	NVL_IGNORED(UINT, "fabrics_connect_timeout_us", .cli = "--fabrics-timeout", .help = FABRICS),
	NVL_IGNORED(TEXT, "multipath", .cli = "-x", .help = FABRICS),
	NVL_IGNORED(INT, "ctrlr_loss_timeout_sec", .cli = "-l", .help = FABRICS),
	NVL_IGNORED(UINT, "reconnect_delay_sec", .cli = "-o", .help = FABRICS),
	NVL_IGNORED(UINT, "fast_io_fail_timeout_sec", .cli = "-u", .help = FABRICS),
	NVL_REFUSED(TEXT, "psk", .cli = "-k", .help = "There is no TLS"),
	NVL_REFUSED(TEXT, "dhchap_key", .help = "There is no authentication"),
	NVL_REFUSED(TEXT, "dhchap_ctrlr_key", .help = "There is no authentication"),
	NVL_UNSTORED(OBJECT, "multipath_opts", .members = nvl_multipath_params, .help = FABRICS),
	NVL_PARAMS_END,
};

struct drive_disk {
	struct nvl_bdev base;
	struct nvl_drive *drive;
	struct nvl_nvme_ns *ns;
};

struct drive_channel {
	struct nvl_bdev_channel base;
	struct nvl_drive_lane *lane; /* another reactor's, if the drive has too few queues */
	struct nvl_nvme_ns *ns;
};

_Static_assert(sizeof(struct nvl_nvme_io) <= sizeof(((struct nvl_bdev_io *)0)->scratch), "it lives there");

static struct drive_channel *channel_of(const struct nvl_bdev_io *io)
{
	return nvl_container_of(io->channel, struct drive_channel, base);
}

static void ring_doorbell(struct nvl_task *task)
{
	nvl_nvme_ring(nvl_container_of(task, struct nvl_drive_lane, doorbell)->queue);
}

static enum nvl_progress poll_lane(struct nvl_poller *poller)
{
	struct nvl_drive_lane *lane = nvl_container_of(poller, struct nvl_drive_lane, poller);

	if (!nvl_nvme_poll(lane->queue, lane->reactor->now))
		return lane->queue->outstanding ? NVL_WAITING : NVL_IDLE;
	nvl_defer(lane->reactor, &lane->doorbell);
	return NVL_WORKED;
}

/* Only a status about the data means anything to our host: the rest is between the drive and us. */
static uint16_t status_for_host(uint16_t status)
{
	uint16_t code = status & NVL_SC_MASK;

	if (!code || (code & NVL_SC_TYPE_MASK) == NVL_SC_TYPE_MEDIA || code == NVL_SC_WRITE_PROTECTED ||
	    (code >= NVL_SC_LBA_OUT_OF_RANGE && code <= NVL_SC_NS_NOT_READY))
		return status & (NVL_SC_MASK | NVL_SC_DNR);
	return NVL_SC_INTERNAL | (status & NVL_SC_DNR);
}

static void finish(struct nvl_nvme_io *nvme_io)
{
	struct nvl_bdev_io *io = nvl_container_of(nvme_io, struct nvl_bdev_io, scratch);

	io->status = status_for_host(nvme_io->status);
	if (likely(channel_of(io)->lane->reactor == io->channel->reactor))
		nvl_bdev_complete(io, io->status);
	else
		nvl_bdev_complete_from_afar(io);
}

static void start_on_lane(struct nvl_bdev_io *io)
{
	static const uint8_t opcodes[] = { [NVL_BDEV_READ] = NVL_OPC_READ,
					   [NVL_BDEV_WRITE] = NVL_OPC_WRITE,
					   [NVL_BDEV_UNMAP] = NVL_OPC_DSM,
					   [NVL_BDEV_ZERO] = NVL_OPC_WRITE_ZEROES,
					   [NVL_BDEV_FLUSH] = NVL_OPC_FLUSH };
	struct drive_channel *channel = channel_of(io);
	struct nvl_drive_lane *lane = channel->lane;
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

static void drive_submit(struct nvl_bdev_io *io)
{
	struct nvl_reactor *runner = channel_of(io)->lane->reactor;

	if (likely(runner == io->channel->reactor))
		start_on_lane(io);
	else
		nvl_post(runner, &io->msg, start_for_another_reactor);
}

static int drive_open(struct nvl_bdev *bdev, NVL_UNUSED struct nvl_error *err)
{
	struct drive_disk *disk = nvl_container_of(bdev, struct drive_disk, base);
	const struct drive_disk *wanted = bdev->context;
	const struct nvl_nvme_ctrlr *ctrlr = wanted->drive->ctrlr;
	struct nvl_nvme_ns *ns = wanted->ns;

	bdev->context = NULL;
	disk->drive = wanted->drive;
	disk->ns = ns;
	bdev->blocks = ns->blocks;
	bdev->block_size = 1U << ns->block_shift;
	bdev->physical_block_size = ns->physical_block_size;
	bdev->alignment = 4;
	bdev->read_only = ns->read_only;
	bdev->has_cache = ctrlr->id.has_cache;
	bdev->unmapped_reads_zero = ns->unmapped_reads_zero && ctrlr->id.oncs & NVL_ONCS_DSM;
	bdev->node = ctrlr->node;
	/* Some models give every drive the same identifier. Hosts store the result, so this text is fixed. */
	nvl_uuid_derive(&bdev->uuid, "nvlane drive %04x %s %s %u %s", ctrlr->id.vendor, ctrlr->id.model,
			ctrlr->id.serial, ns->nsid,
			nvl_uuid_format(&ns->uuid, (char[NVL_UUID_TEXT_SIZE]){ 0 }));
	return 0;
}

static void drive_open_channel(struct nvl_bdev_channel *base)
{
	struct drive_channel *channel = nvl_container_of(base, struct drive_channel, base);
	struct nvl_drive *drive = nvl_drive_of(base->bdev);

	channel->lane = &drive->lane[base->reactor->index % drive->ctrlr->queue_count];
	channel->ns = nvl_drive_ns_of(base->bdev);
}

static const struct nvl_bdev_driver drive_driver = {
	.name = "nvme",
	.product = "NVMe disk",
	.size = sizeof(struct drive_disk),
	.channel_size = sizeof(struct drive_channel),
	.open = drive_open,
	.open_channel = drive_open_channel,
	.submit = drive_submit,
};

struct nvl_drive *nvl_drive_of(const struct nvl_bdev *bdev)
{
	return bdev->driver == &drive_driver ? nvl_container_of(bdev, struct drive_disk, base)->drive : NULL;
}

struct nvl_nvme_ns *nvl_drive_ns_of(const struct nvl_bdev *bdev)
{
	return nvl_container_of(bdev, struct drive_disk, base)->ns;
}

int nvl_drive_create_bdev(struct nvl_drive *drive, struct nvl_nvme_ns *ns, struct nvl_bdev **out,
			  struct nvl_error *err)
{
	struct drive_disk wanted = { .drive = drive, .ns = ns };

	snprintf(wanted.base.opts.name, sizeof(wanted.base.opts.name), "%sn%u", drive->opts.name, ns->nsid);
	return nvl_bdev_create(&drive_driver, &wanted.base.opts, &wanted, drive->reactors, out, err);
}

struct visit {
	struct nvl_drive *drive;
	nvl_nvme_queue_fn *fn;
	void *arg;
};

static void visit_lane(struct nvl_reactor *reactor, void *arg)
{
	const struct visit *visit = arg;
	struct nvl_drive_lane *lane = &visit->drive->lane[reactor->index];

	if (!lane->queue)
		return;
	visit->fn(lane->queue, reactor->now, visit->arg);
	nvl_poller_start(reactor, &lane->poller);
	nvl_defer(reactor, &lane->doorbell);
}

static void visit_lanes(void *owner, nvl_nvme_queue_fn *fn, void *arg)
{
	struct visit visit = { owner, fn, arg };

	nvl_reactors_call(visit.drive->reactors, visit_lane, &visit);
}

int nvl_drive_attach(const struct nvl_drive_opts *opts, const struct nvl_nvme_opts *nvme_opts,
		     struct nvl_reactors *reactors, struct nvl_drive **out, struct nvl_error *err)
{
	struct nvl_drive *drive = nvl_alloc_lines(sizeof(*drive));
	unsigned queues =
		opts->num_io_queues ? NVL_MIN(opts->num_io_queues, reactors->count) : reactors->count;
	struct nvl_nvme_opts driver_opts = *nvme_opts;
	int nodes[NVL_MAX_REACTORS];

	driver_opts.avoid_write_zeroes = opts->avoid_write_zeroes;

	for (unsigned i = 0; i < queues; i++)
		nodes[i] = reactors->at[i]->node;

	int rc = drive ? nvl_nvme_attach_pcie(opts->traddr, &driver_opts, queues, nodes, &drive->ctrlr, err)
		       : nvl_fail_no_memory(err);

	if (rc) {
		free(drive);
		return rc;
	}
	drive->opts = *opts;
	drive->reactors = reactors;
	for (unsigned i = 0; i < drive->ctrlr->queue_count; i++)
		drive->lane[i] = (struct nvl_drive_lane){ .queue = drive->ctrlr->queues[i],
							  .reactor = reactors->at[i],
							  .poller.poll = poll_lane,
							  .doorbell.run = ring_doorbell };
	rc = nvl_nvme_start_keeper(drive->ctrlr, visit_lanes, drive, err);
	if (rc) {
		nvl_nvme_detach(drive->ctrlr);
		free(drive);
		return rc;
	}
	if (drive->ctrlr->queue_count < reactors->count)
		nvl_notice("drive %s has %u I/O queues for %u reactors, so some reactors hand their I/O to "
			   "others",
			   opts->traddr, drive->ctrlr->queue_count, reactors->count);
	*out = drive;
	return 0;
}

static void stop_lane(struct nvl_reactor *reactor, void *arg)
{
	struct nvl_drive_lane *lane = &((struct nvl_drive *)arg)->lane[reactor->index];

	nvl_list_remove(&lane->poller.link);
	nvl_list_remove(&lane->doorbell.link);
}

void nvl_drive_detach(struct nvl_drive *drive)
{
	nvl_nvme_stop_keeper(drive->ctrlr);
	nvl_reactors_call(drive->reactors, stop_lane, drive);
	nvl_nvme_detach(drive->ctrlr);
	free(drive);
}
