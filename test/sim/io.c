/* The I/O commands that hosts send, and the verdict on each completion. */
#include "host.h"

#include "disk.h"
#include "machine.h"
#include "random.h"
#include "trace.h"

#include <stdlib.h>

/* Most I/O stays in so few blocks that commands collide. */
#define HOT_BLOCKS 24U
#define DSM_RANGES 3

static const struct sim_volume *volume_of(const struct sim_command *command)
{
	return &sim_config.volumes[command->extent.volume];
}

static bool flushes_all(const struct sim_command *command)
{
	return command->sqe.nsid == NVL_NSID_ALL;
}

static bool fits_volume(const struct sim_command *command)
{
	return command->extent.lba + command->extent.count <= volume_of(command)->blocks;
}

static bool was_resized(const struct sim_command *command)
{
	return volume_of(command)->resized_at > command->began;
}

static bool disk_has_failed(const struct sim_command *command)
{
	return flushes_all(command)
		       ? sim_subsystem_failed_since(volume_of(command)->subsystem, command->began)
		       : sim_volume_failed_since(volume_of(command), command->began);
}

static bool may_differ(const struct sim_command *command)
{
	struct sim_extent extent = command->extent;

	for (uint32_t i = 0; i < extent.count; i++)
		if (sim_model_allows_other(command->floors, extent.volume, extent.lba + i,
					   sim_identify_block(extent, command->data, i)))
			return true;
	return false;
}

static bool noted(enum sim_event event, const struct sim_command *command)
{
	sim_note(event, command->extent.volume,
		 (uint64_t)command->write << 32 | command->extent.lba << 16 | command->extent.count);
	return true;
}

static bool status_has_cause(const struct sim_command *command)
{
	const struct sim_switch *attached = &volume_of(command)->attached;

	switch (command->status) {
	case NVL_SC_SUCCESS:
		return flushes_all(command) || (!command->damaged && !command->outlived_namespace &&
						!sim_stayed(attached, SIM_OFF, command->began) &&
						(fits_volume(command) || was_resized(command)));
	case NVL_SC_INVALID_NS:
		return !flushes_all(command) && !sim_stayed(attached, SIM_ON, command->began) &&
		       noted(SIM_STATUS_NO_NAMESPACE, command);
	case NVL_SC_LBA_OUT_OF_RANGE:
		return (!fits_volume(command) || was_resized(command)) &&
		       noted(SIM_STATUS_OUT_OF_RANGE, command);
	case NVL_SC_ABORT_REQUESTED:
		return command->abort_sent;
	case NVL_SC_TRANSIENT_TRANSPORT:
		return command->damaged && noted(SIM_BAD_DATA_DIGEST, command);
	case NVL_SC_COMPARE_FAILURE:
		return command->sqe.opcode == NVL_OPC_COMPARE && !command->damaged && may_differ(command) &&
		       noted(SIM_COMPARE_UNEQUAL, command);
	case NVL_SC_INTERNAL:
		return sim_memory.failed_at > command->began || disk_has_failed(command);
	case NVL_SC_READ_ERROR:
	case NVL_SC_WRITE_FAULT:
		return disk_has_failed(command) && noted(SIM_STATUS_DISK_ERROR, command);
	default:
		return false;
	}
}

static enum sim_outcome outcome_of(uint16_t status)
{
	if (!status)
		return SIM_WRITTEN;
	return status == NVL_SC_INTERNAL || status == NVL_SC_WRITE_FAULT ? SIM_PERHAPS_WRITTEN
									 : SIM_NOT_WRITTEN;
}

static void check_data(const struct sim_command *command, const char *place)
{
	struct sim_extent extent = command->extent;

	for (uint32_t i = 0; i < extent.count; i++)
		sim_model_check(command->floors, extent.volume, extent.lba + i,
				sim_identify_block(extent, command->data, i), place);
}

/* A write is durable if the media has it or one that is not older. */
static void check_own_blocks_durable(struct sim_command *command, enum sim_event event)
{
	struct sim_extent extent = command->extent;

	for (uint32_t i = 0; command->write && i < extent.count; i++)
		command->floors->of[extent.volume][extent.lba + i] = command->began;
	sim_disk_check_durable(command->floors, extent, "on the media after a command that promised it");
	noted(event, command);
}

static void check_durability(const struct sim_host *host, struct sim_command *command)
{
	struct sim_extent all = { command->extent.volume, 0, 0, SIM_BLOCKS };

	if (flushes_all(command)) {
		if (sim_subsystem_check_durable(host->subsystem, command->floors, command->began,
						"on the media after a Flush of all"))
			noted(SIM_DURABLE_BY_FLUSH, command);
	} else if (!sim_volume_has_cache(volume_of(command)) || command->sqe.opcode == NVL_OPC_DSM) {
		return;
	} else if (command->sqe.opcode == NVL_OPC_FLUSH) {
		sim_disk_check_durable(command->floors, all, "on the media after a Flush");
		noted(SIM_DURABLE_BY_FLUSH, command);
	} else if (command->sqe.rw.control & NVL_RW_FUA) {
		check_own_blocks_durable(command, SIM_DURABLE_BY_FUA);
	} else if (command->write && sim_stayed(&host->cache_off, SIM_ON, command->began)) {
		check_own_blocks_durable(command, SIM_DURABLE_WITH_CACHE_OFF);
	}
}

static void note_success(const struct sim_command *command)
{
	static const enum sim_event events[] = {
		[NVL_OPC_FLUSH] = SIM_FLUSH,
		[NVL_OPC_WRITE] = SIM_WRITE,
		[NVL_OPC_READ] = SIM_READ,
		[NVL_OPC_COMPARE] = SIM_COMPARE_EQUAL,
		[NVL_OPC_WRITE_ZEROES] = SIM_WRITE_ZEROES,
		[NVL_OPC_DSM] = SIM_DEALLOCATE,
	};

	noted(flushes_all(command) ? SIM_FLUSH_ALL : events[command->sqe.opcode], command);
	if (volume_of(command)->is_ram)
		noted(SIM_IO_ON_RAM_DISK, command);
	if (volume_of(command)->has_delay)
		noted(SIM_IO_ON_DELAY_DISK, command);
	if (volume_of(command)->has_faults)
		noted(SIM_IO_ON_ERROR_DISK, command);
}

static void judge(struct sim_queue *queue, struct sim_command *command)
{
	sim_require(status_has_cause(command),
		    "command %#x, opcode %#x, on connection %u has no cause for status %#x", command->sqe.cid,
		    command->sqe.opcode, queue->wire->serial, command->status);
	if (command->write)
		sim_model_end(command->write, outcome_of(command->status));
	if (command->status)
		return;
	note_success(command);
	if (command->sqe.opcode == NVL_OPC_READ)
		check_data(command, "read by a host");
	else if (command->sqe.opcode == NVL_OPC_COMPARE)
		check_data(command, "found equal by Compare");
	check_durability(queue->host, command);
}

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

		ranges[i] = (struct nvl_dsm_range){ .blocks = count, .lba = lba };
		lba += count;
		left -= count;
	}
	command->sqe.cdw10 = DSM_RANGES - 1;
	command->sqe.cdw11 = NVL_DSM_DEALLOCATE;
}

static void describe_blocks(struct sim_command *command)
{
	struct sim_extent extent = command->extent;

	command->sqe.rw.lba = extent.lba;
	command->sqe.rw.blocks_minus_1 = (uint16_t)(extent.count - 1);
	command->sqe.rw.control = sim_one_in(6) ? NVL_RW_FUA : 0;
	for (uint32_t i = 0; command->len && !command->to_host && i < extent.count; i++)
		sim_fill_block(extent, command->data, i,
			       command->write ? command->write
					      : sim_model_latest(extent.volume, extent.lba + i));
}

static void submit(struct sim_queue *queue, uint8_t opcode, struct sim_extent extent, uint32_t len)
{
	struct sim_command *command = sim_command_new(opcode, len, judge);
	bool zeroes = opcode == NVL_OPC_WRITE_ZEROES || opcode == NVL_OPC_DSM;

	command->extent = extent;
	command->sqe.nsid = extent.volume + 1;
	command->floors = malloc(sizeof(sim_floors));
	sim_require(command->floors, "the simulator is out of memory");
	*command->floors = sim_floors;
	if (zeroes || opcode == NVL_OPC_WRITE)
		command->write = sim_model_begin(extent, zeroes, queue->wire->serial);
	if (opcode == NVL_OPC_DSM)
		describe_ranges(command);
	else if (opcode != NVL_OPC_FLUSH)
		describe_blocks(command);
	else if (sim_one_in(3))
		command->sqe.nsid = NVL_NSID_ALL;
	sim_queue_submit(queue, command);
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
