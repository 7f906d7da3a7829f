/* The verdict on each completion of an I/O command. */
#include "host.h"

#include "disk.h"
#include "history.h"
#include "machine.h"
#include "trace.h"

/* A pause stops a Copy between two pieces, and the Copy may have lost its right to go on by then. */
static bool may_be_cut_short(const struct sim_command *command)
{
	return command->sqe.opcode == NVL_OPC_COPY && sim_config.paused_at > command->began;
}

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

/* Whether a reservation has given this answer to it. None is on record while a namespace comes or goes. */
static bool reservation_said(bool answer, const struct sim_host *host, const struct sim_command *command)
{
	bool writes = command->write || command->sqe.opcode == NVL_OPC_FLUSH;

	if (sim_config.stopping || !sim_stayed(&volume_of(command)->attached, SIM_ON, command->began))
		return answer || sim_config.reservation_odds;
	return sim_history_has_said(answer, command->extent.volume, host->began, writes, command->began);
}

static bool sharing_explains(const struct sim_host *host, const struct sim_command *command)
{
	const struct sim_volume *volume = volume_of(command);

	switch (flushes_all(command) ? NVL_SC_SUCCESS : command->status) {
	case NVL_SC_INVALID_NS:
		return !sim_stayed(&volume->visible[host->index], SIM_ON, command->began) &&
		       noted(SIM_STATUS_HIDDEN, command);
	case NVL_SC_ANA_INACCESSIBLE:
		return sim_access_was_cut(host, command) && noted(SIM_STATUS_INACCESSIBLE, command);
	case NVL_SC_RESERVATION_CONFLICT:
		return reservation_said(false, host, command) && noted(SIM_STATUS_CONFLICT, command);
	case NVL_SC_PREEMPTED:
		return !sim_stayed(&volume->attached, SIM_ON, command->began) || sim_config.stopping ||
		       (sim_history_has_aborted(volume->index, host->began, command->sent_at) &&
			noted(SIM_STATUS_PREEMPTED, command));
	case NVL_SC_FAILED_FUSED: /* fused.c looks at the other half */
		return command->pairing == SIM_PAIRED || command->pairing == SIM_MISMATCHED;
	case NVL_SC_MISSING_FUSED:
		return command->pairing == SIM_ALONE;
	case NVL_SC_INVALID_FIELD:
		return command->pairing == SIM_MISMATCHED;
	default:
		return false;
	}
}

static void check_admitted(const struct sim_host *host, const struct sim_command *command)
{
	sim_require(sim_access_was_open(host, command),
		    "command %#x of host %u has run on volume %u, which is hidden or inaccessible",
		    command->sqe.cid, host->index, command->extent.volume);
	sim_require(reservation_said(true, host, command),
		    "command %#x of host %u has run against the reservation of volume %u", command->sqe.cid,
		    host->index, command->extent.volume);
}

/* The target watches a write once its data has taken 100 ms. A fused pair reports through its Compare. */
static bool may_be_too_late(const struct sim_command *command)
{
	return (command->write || command->pairing == SIM_PAIRED) && sim_now >= command->sent_at + 100 * MSEC;
}

static bool status_has_cause(const struct sim_host *host, const struct sim_command *command)
{
	const struct sim_switch *attached = &volume_of(command)->attached;

	switch (command->status) {
	case NVL_SC_SUCCESS:
		return flushes_all(command) || (!command->damaged && !command->outlived_namespace &&
						!sim_stayed(attached, SIM_OFF, command->began) &&
						(fits_volume(command) || was_resized(command)));
	case NVL_SC_INVALID_NS:
		if (sim_stayed(attached, SIM_ON, command->began))
			return sharing_explains(host, command);
		return !flushes_all(command) && noted(SIM_STATUS_NO_NAMESPACE, command);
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
	case NVL_SC_PATH_ERROR:
		return may_be_cut_short(command) ||
		       (may_be_too_late(command) && noted(SIM_STATUS_TOO_LATE, command));
	case NVL_SC_INTERNAL:
		return sim_memory.failed_at > command->began || disk_has_failed(command);
	case NVL_SC_READ_ERROR:
	case NVL_SC_WRITE_FAULT:
		return disk_has_failed(command) && noted(SIM_STATUS_DISK_ERROR, command);
	default:
		return sharing_explains(host, command);
	}
}

static enum sim_outcome outcome_of(const struct sim_command *command)
{
	uint16_t status = command->status;

	if (status == NVL_SC_READ_ERROR && command->sqe.opcode == NVL_OPC_COPY)
		return SIM_PERHAPS_WRITTEN;
	if (!status)
		return SIM_WRITTEN;
	if (status == NVL_SC_PATH_ERROR && may_be_cut_short(command))
		return SIM_PERHAPS_WRITTEN;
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
		[NVL_OPC_COPY] = SIM_COPY,
	};

	noted(flushes_all(command) ? SIM_FLUSH_ALL : events[command->sqe.opcode], command);
	if (volume_of(command)->is_ram)
		noted(SIM_IO_ON_RAM_DISK, command);
	if (volume_of(command)->has_delay)
		noted(SIM_IO_ON_DELAY_DISK, command);
	if (volume_of(command)->has_faults)
		noted(SIM_IO_ON_ERROR_DISK, command);
}

void sim_io_judge(struct sim_queue *queue, struct sim_command *command)
{
	sim_require(status_has_cause(queue->host, command),
		    "command %#x, opcode %#x, on connection %u has no cause for status %#x", command->sqe.cid,
		    command->sqe.opcode, queue->wire->serial, command->status);
	if (command->write)
		sim_model_end(command->write, outcome_of(command));
	if (command->status)
		return;
	if (!flushes_all(command))
		check_admitted(queue->host, command);
	note_success(command);
	if (command->sqe.opcode == NVL_OPC_READ)
		check_data(command, "read by a host");
	else if (command->sqe.opcode == NVL_OPC_COMPARE)
		check_data(command, "found equal by Compare");
	check_durability(queue->host, command);
}
