/* Fused Compare and Write, whole and broken, and whether the two statuses agree. */
#include "host.h"

#include "random.h"
#include "trace.h"

#define FUSED_BYTES_MAX (8U * KIB)

static bool is_first(const struct sim_command *command)
{
	return command->sqe.flags & NVL_SQE_FIRST;
}

/* The Write has reached the disk if and only if the Compare has succeeded. */
static void check_pair(uint16_t compare, uint16_t write)
{
	bool write_ran = !write || write == NVL_SC_WRITE_FAULT;

	sim_require(compare ? !write_ran : write_ran || write == NVL_SC_INTERNAL,
		    "a fused Compare has status %#x, and its Write %#x", compare, write);
	sim_require(compare != NVL_SC_FAILED_FUSED || write != NVL_SC_FAILED_FUSED,
		    "each half of a fused pair blames the other");
	sim_require(compare != NVL_SC_COMPARE_FAILURE || write == NVL_SC_FAILED_FUSED,
		    "the Write of an unequal fused Compare has status %#x", write);
	if (compare == NVL_SC_ABORT_REQUESTED || write == NVL_SC_ABORT_REQUESTED)
		sim_note(SIM_FUSED_ABORTED, compare, write);
	else if (compare == NVL_SC_COMPARE_FAILURE)
		sim_note(SIM_FUSED_UNEQUAL, compare, write);
	else
		sim_note(write ? SIM_FUSED_FAILS : SIM_FUSED_WRITTEN, compare, write);
}

static void judge(struct sim_queue *queue, struct sim_command *command)
{
	struct sim_command *partner = command->partner;

	if (partner) {
		partner->partner = NULL;
		partner->partner_status = command->status;
	} else if (command->pairing == SIM_PAIRED) {
		check_pair(is_first(command) ? command->status : command->partner_status,
			   is_first(command) ? command->partner_status : command->status);
	} else {
		sim_note(SIM_FUSED_BROKEN, command->pairing, command->status);
	}
	sim_require(command->pairing == SIM_PAIRED ||
			    (command->status && command->status != NVL_SC_COMPARE_FAILURE),
		    "command %#x of a broken fused pair has run", command->sqe.cid);
	sim_io_judge(queue, command);
}

static struct sim_command *new_half(struct sim_queue *queue, uint8_t role, struct sim_extent extent,
				    enum sim_pairing pairing)
{
	struct sim_command *command =
		sim_io_new(queue, role == NVL_SQE_FIRST ? NVL_OPC_COMPARE : NVL_OPC_WRITE, extent,
			   extent.count * extent.block_size);

	command->sqe.flags |= role;
	command->pairing = pairing;
	command->done = judge;
	return command;
}

static void submit_pair(struct sim_queue *queue, struct sim_extent extent, enum sim_pairing pairing)
{
	struct sim_command *compare = new_half(queue, NVL_SQE_FIRST, extent, pairing);

	if (pairing == SIM_MISMATCHED)
		extent.lba = extent.lba ? extent.lba - 1 : 1;

	struct sim_command *write = new_half(queue, NVL_SQE_SECOND, extent, pairing);

	compare->partner = write;
	write->partner = compare;
	sim_model_make_conditional(write->write);
	sim_queue_submit(queue, compare);
	sim_queue_submit(queue, write);
	/* The target may judge the Write by what it found when the Compare came. */
	write->began = compare->began;
	if (compare->in_capsule != write->in_capsule)
		sim_note(write->in_capsule ? SIM_FUSED_WRITE_DATA_FIRST : SIM_FUSED_COMPARE_DATA_FIRST,
			 queue->wire->serial, 0);
}

void sim_fused_submit_any(struct sim_queue *queue, struct sim_extent extent)
{
	uint64_t choice = sim_below(24);

	extent.count = NVL_MIN(extent.count, (uint32_t)FUSED_BYTES_MAX / extent.block_size);
	if (choice > 1) {
		submit_pair(queue, extent, choice == 2 ? SIM_MISMATCHED : SIM_PAIRED);
		return;
	}
	sim_queue_submit(queue, new_half(queue, choice ? NVL_SQE_FIRST : NVL_SQE_SECOND, extent, SIM_ALONE));
	/* A first half waits until the next command shows that it is alone. */
	sim_queue_submit(queue, sim_io_new(queue, NVL_OPC_WRITE, extent, extent.count * extent.block_size));
}
