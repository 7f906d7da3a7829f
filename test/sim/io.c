/* The I/O commands that hosts send. */
#include "host.h"

#include "random.h"
#include "trace.h"

#include <stdlib.h>

/* Most I/O stays in so few blocks that commands collide. */
#define HOT_BLOCKS 24U
#define DSM_RANGES 3
#define COPY_RANGES 3
/* More than the target copies at once, with large blocks. */
#define COPY_BLOCKS_MAX 60U

static struct sim_extent draw_extent(const struct sim_host *host, bool moves_data)
{
	unsigned step = sim_config.subsystem_count;
	unsigned choices = (sim_config.volume_count - host->subsystem + step - 1) / step;
	const struct sim_volume *volume = &sim_config.volumes[host->subsystem + step * sim_below(choices)];
	struct sim_extent extent = { volume->index, volume->block_size };
	uint32_t most =
		moves_data ? sim_config.transport.common.max_io_size / volume->block_size : SIM_BLOCKS;

	extent.count = (uint32_t)(sim_one_in(5) ? sim_between(1, most) : sim_skewed(NVL_MIN(most, 8)));
	extent.lba = (uint32_t)sim_below(sim_one_in(4) ? SIM_BLOCKS : HOT_BLOCKS);
	extent.lba = NVL_MIN(extent.lba, SIM_BLOCKS - extent.count);
	return extent;
}

/* Cuts the extent into ranges, some of them empty. */
static void describe_ranges(struct sim_command *command)
{
	struct nvl_dsm_range *ranges = (struct nvl_dsm_range *)command->data;
	uint32_t lba = command->extent.lba, left = command->extent.count;

	for (unsigned i = DSM_RANGES; i--;) {
		uint32_t count = i ? (uint32_t)sim_below(left + 1) : left;

		ranges[i] = (struct nvl_dsm_range){ .nlb = count, .slba = lba };
		lba += count;
		left -= count;
	}
	command->sqe.cdw10 = DSM_RANGES - 1;
	command->sqe.cdw11 = NVL_DSM_DEALLOCATE;
}

/* Cuts a Copy's length into ranges below its destination. */
static void describe_sources(struct sim_command *command)
{
	struct nvl_copy_range *ranges = memset(command->data, 0, command->len);
	uint32_t sources[SIM_BLOCKS], total = command->extent.count, used = 0;

	for (uint32_t done = 0; done < total; used++) {
		uint32_t count =
			used + 1 < COPY_RANGES ? (uint32_t)sim_between(1, total - done) : total - done;
		uint32_t lba = (uint32_t)sim_below(NVL_MIN(command->extent.lba - count + 1, HOT_BLOCKS));

		ranges[used] = (struct nvl_copy_range){ .slba = lba, .nlb = (uint16_t)(count - 1) };
		while (count--)
			sources[done++] = lba++;
	}
	command->sqe.rw.slba = command->extent.lba;
	command->sqe.cdw12 = used - 1;
	command->sqe.rw.control = sim_one_in(6) ? NVL_RW_FUA : 0;
	sim_model_make_copy(command->write, sources);
}

static void describe_blocks(struct sim_command *command)
{
	struct sim_extent extent = command->extent;

	command->sqe.rw.slba = extent.lba;
	command->sqe.rw.nlb = (uint16_t)(extent.count - 1);
	command->sqe.rw.control = sim_one_in(6) ? NVL_RW_FUA : 0;
	for (uint32_t i = 0; command->len && !command->to_host && i < extent.count; i++)
		sim_fill_block(extent, command->data, i,
			       command->write ? command->write
					      : sim_model_latest(extent.volume, extent.lba + i));
}

struct sim_command *sim_io_new(struct sim_queue *queue, uint8_t opcode, struct sim_extent extent,
			       uint32_t len)
{
	struct sim_command *command = sim_command_new(opcode, len, sim_io_judge);
	bool zeroes = opcode == NVL_OPC_WRITE_ZEROES || opcode == NVL_OPC_DSM;

	command->extent = extent;
	command->sqe.nsid = extent.volume + 1;
	command->floors = malloc(sizeof(sim_floors));
	sim_require(command->floors, "the simulator is out of memory");
	*command->floors = sim_floors;
	if (zeroes || opcode == NVL_OPC_WRITE || opcode == NVL_OPC_COPY)
		command->write = sim_model_begin(extent, zeroes, queue->wire->serial, queue->host->began);
	if (opcode == NVL_OPC_DSM)
		describe_ranges(command);
	else if (opcode == NVL_OPC_COPY)
		describe_sources(command);
	else if (opcode != NVL_OPC_FLUSH)
		describe_blocks(command);
	else if (sim_one_in(3))
		command->sqe.nsid = NVL_NSID_ALL;
	return command;
}

static void submit(struct sim_queue *queue, uint8_t opcode, struct sim_extent extent, uint32_t len)
{
	sim_queue_submit(queue, sim_io_new(queue, opcode, extent, len));
}

static void submit_copy(struct sim_queue *queue, struct sim_extent extent)
{
	extent.count = NVL_MIN(extent.count, COPY_BLOCKS_MAX);
	extent.lba = NVL_MAX(extent.lba, extent.count);
	submit(queue, NVL_OPC_COPY, extent, COPY_RANGES * sizeof(struct nvl_copy_range));
}

/* Those that lock blocks or namespaces. False if it sends none. */
static bool submit_locking(struct sim_queue *queue)
{
	if (sim_one_in(sim_config.reservation_odds))
		sim_reservation_submit_any(queue, draw_extent(queue->host, false).volume);
	else if (queue->depth - queue->outstanding >= 2 && sim_one_in(sim_config.fused_odds))
		sim_fused_submit_any(queue, draw_extent(queue->host, true));
	else if (sim_one_in(sim_config.copy_odds))
		submit_copy(queue, draw_extent(queue->host, false));
	else
		return false;
	return true;
}

void sim_io_submit_any(struct sim_queue *queue)
{
	struct sim_extent extent = queue->lost_write;
	uint8_t opcode = (uint8_t)SIM_PICK(NVL_OPC_WRITE, NVL_OPC_READ);

	queue->lost_write.count = 0;
	if (extent.count && sim_config.volumes[extent.volume].subsystem == queue->host->subsystem) {
		/* Newer data for the same blocks, while the disk may still have the old write. */
		extent.count = 1;
		submit(queue, NVL_OPC_WRITE, extent, extent.block_size);
		return;
	}
	if (submit_locking(queue))
		return;
	if (sim_one_in(4))
		opcode = (uint8_t)SIM_PICK(NVL_OPC_FLUSH, NVL_OPC_COMPARE, NVL_OPC_WRITE_ZEROES, NVL_OPC_DSM);

	bool moves_data = opcode == NVL_OPC_WRITE || opcode == NVL_OPC_READ || opcode == NVL_OPC_COMPARE;

	extent = draw_extent(queue->host, moves_data);
	if (opcode == NVL_OPC_FLUSH)
		extent.lba = extent.count = 0;
	if (opcode == NVL_OPC_DSM)
		submit(queue, opcode, extent, DSM_RANGES * sizeof(struct nvl_dsm_range));
	else
		submit(queue, opcode, extent, moves_data ? extent.count * extent.block_size : 0);
}
