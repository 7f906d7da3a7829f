#include "load.h"

#include "media.h"
#include "random.h"
#include "scheduler.h"
#include "trace.h"
#include "util/clock.h"

#define DEPTH_MAX 12
#define IO_TIME_MAX (60 * SEC)
#define UNREAD UINT64_C(0x0bad0bad0bad0bad)

struct request {
	struct nvl_bdev_io io;
	struct nvl_msg start;
	struct nvl_reactor *reactor;
	enum { IDLE, POSTED, RUNNING } state;
	unsigned disk;
	struct sim_blocks blocks;
	uint32_t begun;
	uint16_t write;
};

struct sim_load sim_load;

/* The last request is for sim_load_run. */
static struct request requests[DEPTH_MAX + 1];
static uint8_t buffers[DEPTH_MAX + 1][SIM_CONTENT_BLOCKS * SIM_MEDIA_BLOCK_SIZE_MAX]
	__attribute__((aligned(4096)));
static struct nvl_reactors *reactors;
static struct sim_actor hosts;
static unsigned depth, flush_odds, fua_odds, discard_odds;
static uint64_t gap_max;

bool sim_load_owns_buffer(const uint8_t *data)
{
	return (uintptr_t)data - (uintptr_t)buffers < sizeof(buffers);
}

bool sim_load_still_lends(const uint8_t *data, uint32_t moment)
{
	const struct request *request =
		&requests[((uintptr_t)data - (uintptr_t)buffers) / sizeof(buffers[0])];

	return request->state == RUNNING && request->begun < moment;
}

static void check_read(const struct request *request)
{
	const struct sim_loaded *disk = &sim_load.disks[request->disk];
	uint32_t size = disk->bdev->block_size;

	for (uint32_t i = 0; i < request->blocks.count; i++) {
		const char *fault = sim_contents_judge(
			disk->contents, request->blocks.first + i,
			sim_value_of(request->io.data + (size_t)i * size, size), request->begun, false);

		sim_require(!fault, "in a read of disk %u, %s", request->disk, fault);
	}
}

static void done(struct nvl_bdev_io *io)
{
	struct request *request = nvl_container_of(io, struct request, io);
	const struct sim_loaded *disk = &sim_load.disks[request->disk];
	bool is_advice = io->op == NVL_BDEV_UNMAP && !disk->bdev->unmapped_reads_zero;

	sim_require(request->state == RUNNING, "an I/O completes twice");
	sim_require(nvl_current_reactor == request->reactor, "an I/O completes on another reactor");
	sim_note(SIM_LOAD_DONE, (uint64_t)(request - requests), io->status);
	if (io->status)
		sim_load.judge_failure(request->disk, io, request->begun);
	if (request->write)
		sim_write_end(request->write, !io->status && !is_advice,
			      io->flags & NVL_BDEV_FUA || !disk->bdev->has_cache);
	else if (!io->status && io->op == NVL_BDEV_READ)
		check_read(request);
	else if (!io->status)
		sim_contents_flushed(disk->contents, request->begun);
	if (sim_load.on_end)
		sim_load.on_end(io, request->begun);
	request->state = IDLE;
	sim_wake_by(&hosts, sim_now + sim_below(gap_max));
}

static bool enter_write(struct request *request)
{
	const struct sim_loaded *disk = &sim_load.disks[request->disk];
	uint32_t oldest_read = SIM_ONGOING;

	for (const struct request *other = requests; other <= requests + DEPTH_MAX; other++)
		if (other->state == RUNNING && other->io.op == NVL_BDEV_READ)
			oldest_read = NVL_MIN(oldest_read, other->begun);
	if (!sim_contents_make_room(disk->contents, request->blocks, oldest_read) ||
	    (disk->snapshot && !sim_contents_make_room(disk->snapshot, request->blocks, oldest_read)))
		return false;
	request->write = sim_write_begin(request->io.op != NVL_BDEV_WRITE);
	if (!request->write)
		return false;
	if (request->io.op == NVL_BDEV_UNMAP && sim_load.unmap_may_show_old_bytes &&
	    !disk->bdev->unmapped_reads_zero)
		sim_write_allow_old_bytes(request->write);
	sim_contents_add(disk->contents, request->blocks, request->write);
	if (disk->snapshot)
		sim_contents_add(disk->snapshot, request->blocks, request->write);
	return true;
}

static void submit(struct request *request)
{
	static const enum sim_event events[] = { SIM_LOAD_READ, SIM_LOAD_WRITE, SIM_LOAD_UNMAP, SIM_LOAD_ZERO,
						 SIM_LOAD_FLUSH };
	struct nvl_bdev *bdev = sim_load.disks[request->disk].bdev;
	struct nvl_bdev_io *io = &request->io;
	uint32_t size = bdev->block_size;

	request->write = 0;
	/* If the model has no room for a write, a flush makes some. */
	if (io->op != NVL_BDEV_READ && io->op != NVL_BDEV_FLUSH && !enter_write(request))
		*io = (struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH };
	if (io->op != NVL_BDEV_FLUSH) {
		bool skips_window = io->op != NVL_BDEV_UNMAP || request->blocks.first;

		io->offset = skips_window ? sim_load.window + (uint64_t)request->blocks.first * size : 0;
		io->len = (uint64_t)request->blocks.count * size + (skips_window ? 0 : sim_load.window);
	}
	io->data = io->op <= NVL_BDEV_WRITE ? buffers[request - requests] : NULL;
	for (uint32_t i = 0; io->data && i < request->blocks.count; i++)
		sim_value_fill(request->write ? sim_write_value(request->write, request->blocks.first + i)
					      : UNREAD,
			       io->data + (size_t)i * size, request->write ? size : 64);
	io->done = done;
	request->state = RUNNING;
	request->begun = sim_moment();
	sim_note(events[io->op],
		 (uint64_t)(request - requests) * 100 + request->disk * 10 + request->reactor->index,
		 (uint64_t)request->write << 40 | (uint64_t)io->flags << 32 | request->blocks.first << 16 |
			 request->blocks.count);
	if (sim_load.on_begin)
		sim_load.on_begin(io);
	nvl_bdev_submit(bdev->channel[request->reactor->index], io);
}

static bool takes_io(unsigned disk)
{
	return sim_load.disks[disk].bdev && !sim_load.disks[disk].is_paused && sim_load.disks[disk].blocks;
}

/* Prefers a disk that takes writes. */
static bool choose_disk(unsigned *chosen)
{
	unsigned start = sim_one_in(2) ? sim_load.favourite : (unsigned)sim_below(SIM_LOADED_MAX);
	bool has_found = false, takes_any = sim_one_in(5);

	for (unsigned i = 0; i < SIM_LOADED_MAX; i++) {
		unsigned disk = (start + i) % SIM_LOADED_MAX;

		if (!takes_io(disk))
			continue;
		*chosen = disk;
		has_found = true;
		if (takes_any || !sim_load.disks[disk].only_reads)
			break;
	}
	return has_found;
}

static struct sim_blocks choose_blocks(const struct sim_loaded *disk, bool prefers_units)
{
	uint32_t page = 4096 / disk->bdev->block_size;
	uint32_t unit =
		prefers_units ? sim_load.unit : (uint32_t)SIM_PICK(1, 1, page, page, page, sim_load.unit);
	uint32_t first = (uint32_t)sim_below(disk->blocks) / unit * unit;
	uint32_t count = unit * (uint32_t)sim_skewed(NVL_MAX(1, 2 * sim_load.unit / unit));

	return (struct sim_blocks){ first, NVL_MIN(count, disk->blocks - first) };
}

static struct nvl_bdev_io choose_io(const struct sim_loaded *disk)
{
	if (disk->only_reads || sim_one_in(4))
		return (struct nvl_bdev_io){ .op = NVL_BDEV_READ };
	if (sim_one_in(flush_odds))
		return (struct nvl_bdev_io){ .op = NVL_BDEV_FLUSH };

	uint8_t flags = sim_one_in(fua_odds) ? NVL_BDEV_FUA : 0;

	if (!sim_one_in(discard_odds))
		return (struct nvl_bdev_io){ .op = NVL_BDEV_WRITE, .flags = flags };
	if (sim_one_in(2))
		return (struct nvl_bdev_io){ .op = NVL_BDEV_UNMAP };
	return (struct nvl_bdev_io){ .op = NVL_BDEV_ZERO,
				     .flags = flags | (sim_one_in(2) ? NVL_BDEV_DEALLOCATE : 0) };
}

static void start_any(struct nvl_msg *msg)
{
	struct request *request = nvl_container_of(msg, struct request, start);

	request->state = IDLE;
	if (!choose_disk(&request->disk))
		return;
	request->io = choose_io(&sim_load.disks[request->disk]);
	request->blocks = choose_blocks(&sim_load.disks[request->disk],
					request->io.op > NVL_BDEV_WRITE && sim_one_in(2));
	submit(request);
}

static void post(struct request *request, void (*start)(struct nvl_msg *msg))
{
	request->state = POSTED;
	request->reactor = reactors->at[sim_below(reactors->count)];
	nvl_post(request->reactor, &request->start, start);
}

static void step(struct sim_actor *actor)
{
	for (struct request *request = requests; sim_load.credit && request < requests + depth; request++) {
		if (request->state != IDLE)
			continue;
		sim_load.credit--;
		post(request, start_any);
		sim_wake_by(actor, sim_now + sim_below(gap_max));
		return;
	}
}

void sim_load_start(struct nvl_reactors *all, uint64_t latency)
{
	memset(sim_load.disks, 0, sizeof(sim_load.disks));
	sim_load.credit = sim_load.favourite = 0;
	reactors = all;
	depth = (unsigned)SIM_PICK(1, 3, 6, DEPTH_MAX, DEPTH_MAX);
	gap_max = latency * SIM_PICK(1, 4, 12) / 4;
	flush_odds = (unsigned)SIM_PICK(0, 4, 12);
	fua_odds = (unsigned)SIM_PICK(0, 2, 8);
	discard_odds = (unsigned)SIM_PICK(0, 2, 4, 10);
	sim_actor_start(&hosts, step);
}

void sim_load_stop(void)
{
	sim_actor_stop(&hosts);
}

void sim_load_grant(unsigned credit)
{
	sim_load.credit = credit;
	sim_wake_by(&hosts, sim_now);
}

/* On one disk, or on all for SIM_LOADED_MAX. */
static bool is_busy(unsigned disk)
{
	for (const struct request *request = requests; request <= requests + DEPTH_MAX; request++)
		if (disk == SIM_LOADED_MAX ? request->state != IDLE
					   : request->state == RUNNING && request->disk == disk)
			return true;
	return false;
}

void sim_load_pause(unsigned disk)
{
	sim_load.disks[disk].is_paused = true;
	sim_require(nvl_wait_until(!is_busy(disk), IO_TIME_MAX), "an I/O of disk %u hangs", disk);
}

void sim_load_drain(void)
{
	sim_load.credit = 0;
	sim_require(nvl_wait_until(!is_busy(SIM_LOADED_MAX), IO_TIME_MAX), "an I/O hangs");
}

static void start_given(struct nvl_msg *msg)
{
	submit(nvl_container_of(msg, struct request, start));
}

uint16_t sim_load_run(unsigned disk, enum nvl_bdev_op op, struct sim_blocks blocks)
{
	struct request *request = &requests[DEPTH_MAX];

	*request = (struct request){ .io.op = op, .disk = disk, .blocks = blocks };
	post(request, start_given);
	sim_require(nvl_wait_until(request->state == IDLE, IO_TIME_MAX), "an I/O of disk %u hangs", disk);
	return request->io.status;
}
