/* Finding out whether a member that has failed works again, and is still the disk that it was. */
#include "raid/mirror.h"

#include "util/log.h"

#include <stdlib.h>

/* A disk that has lost writes fails one flush for that, so the first flush does not count. */
enum step { NOT_PROBED, FIRST_FLUSH, SECOND_FLUSH, READ_FIRST_COPY, READ_SECOND_COPY, STEPS };

static unsigned slot_of(const struct rd_member *member)
{
	return (unsigned)(member - member->mirror->members);
}

void nvl_rd_stop_probe(struct rd_member *member)
{
	if (!member->probe_step)
		return;
	nvl_rd_op_discard(&member->probe);
	rd_put(member->probe.channel, &member->copies[0]);
	rd_put(member->probe.channel, &member->copies[1]);
	member->probe_step = NOT_PROBED;
}

static void refuse(struct rd_mirror *mirror, unsigned slot, const char *reason)
{
	nvl_log(NVL_LOG_ERROR, "raid bdev '%s' does not take its member '%s' back: %s", rd_name(mirror),
		mirror->disks[slot]->opts.name, reason);
	mirror->members[slot].state = NVL_RAID_REFUSED;
	mirror->members[slot].reason = reason;
}

/* A remote member can only have been written separately by its own machine, which has then taken over.
 * Otherwise this history goes on, and overtakes the member's so that it counts at the next start. */
void nvl_rd_note_divergence(struct rd_mirror *mirror, unsigned slot, uint64_t generation)
{
	struct rd_header *header = &mirror->array.header;

	if (header->slots[slot].state == RD_SEPARATE)
		return;
	if (header->slots[slot].flags & RD_REMOTE)
		nvl_store(mirror->is_superseded, true);
	else
		header->stamp.generation = NVL_MAX(header->stamp.generation, generation);
	header->slots[slot].state = RD_SEPARATE;
	nvl_rd_unsettle(mirror);
}

static void judge_header(struct rd_mirror *mirror, unsigned slot, const struct rd_header *found)
{
	struct rd_slot *stored = &mirror->array.header.slots[slot];
	enum rd_kinship kinship = nvl_rd_kinship(&mirror->array.header, found);

	if (kinship == RD_STRANGER || found->own_slot != slot) {
		refuse(mirror, slot, "it holds another member's superblock now");
	} else if (kinship == RD_DIVERGED) {
		refuse(mirror, slot, RD_SEPARATE_REASON);
		nvl_rd_note_divergence(mirror, slot, found->stamp.generation);
	} else {
		stored->held = found->stamp;
		if (kinship == RD_OLD_COPY)
			stored->rebuilt = 0;
		nvl_rd_join(mirror, slot);
	}
}

/* Returns false if it is too early to tell. */
static bool judge_superblock(struct rd_member *member)
{
	struct rd_mirror *mirror = member->mirror;
	unsigned slot = slot_of(member), older = 0;
	const uint8_t *copies[2] = { member->copies[0] ? member->copies[0]->data : NULL,
				     member->copies[1] ? member->copies[1]->data : NULL };
	struct rd_header *found = malloc(sizeof(*found));
	int rc = found ? nvl_rd_decode_newer(copies, found, &older) : -ENOMEM;

	mirror->commit.older_copies[slot] = (uint8_t)older;
	if (!rc)
		judge_header(mirror, slot, found);
	free(found);
	if (!rc || rc == -ENOMEM || !copies[0] || !copies[1])
		return !rc;
	/* A new member may have failed before it got its first header. */
	if (!mirror->array.header.slots[slot].held.generation)
		nvl_rd_join(mirror, slot);
	else
		refuse(mirror, slot, "its superblock is gone or damaged");
	return true;
}

/* Returns false if the member has to be probed again. */
static bool judge(struct rd_member *member)
{
	struct rd_mirror *mirror = member->mirror;
	unsigned slot = slot_of(member);
	const struct rd_header *header = &mirror->array.header;

	if (nvl_load(mirror->is_superseded) || (!member->copies[0] && !member->copies[1]))
		return false;
	if (nvl_load(mirror->disks[slot]->blocks) < header->data_offset + header->blocks) {
		member->reason = "it is smaller than the array";
		return false;
	}
	if (mirror->data_offset)
		return judge_superblock(member);
	nvl_rd_join(mirror, slot);
	return true;
}

/* A remote member is asked often, because its answer may be that the other machine has taken over. */
static void end_probe(struct rd_member *member, bool has_failed)
{
	struct rd_mirror *mirror = member->mirror;
	bool is_remote = mirror->array.header.slots[slot_of(member)].flags & RD_REMOTE;

	if (has_failed || !judge(member)) {
		member->patience =
			NVL_MIN(NVL_MAX(2 * member->patience, mirror->timeout / 8), mirror->timeout);
		member->retry_at = mirror->home->now + (is_remote ? mirror->timeout / 8 : member->patience);
	}
	nvl_rd_stop_probe(member);
	nvl_rd_publish_status(mirror);
	nvl_count(member->probes, 1);
	nvl_rd_kick(mirror);
}

static void take_step(struct rd_member *member);

static void step_done(struct rd_op *op)
{
	struct rd_member *member = nvl_container_of(op, struct rd_member, probe);

	if (op->failed && member->probe_step >= READ_FIRST_COPY)
		rd_put(op->channel, &member->copies[member->probe_step - READ_FIRST_COPY]);
	if (op->failed && member->probe_step == SECOND_FLUSH) {
		end_probe(member, true);
		return;
	}
	member->probe_step += member->probe_step == FIRST_FLUSH && !op->failed ? 2 : 1;
	if (member->probe_step == STEPS)
		end_probe(member, false);
	else
		take_step(member);
}

/* Without a superblock, the reads only show that the disk answers. */
static void take_step(struct rd_member *member)
{
	struct rd_mirror *mirror = member->mirror;
	uint32_t block_size = mirror->array.base.block_size;
	struct rd_command command = { .op = NVL_BDEV_FLUSH };

	if (member->probe_step >= READ_FIRST_COPY) {
		unsigned copy = member->probe_step - READ_FIRST_COPY;

		command.op = NVL_BDEV_READ;
		command.offset = mirror->data_offset ? rd_header_offset(copy, block_size)
						     : copy * (mirror->array.header.blocks - 1) * block_size;
		command.len = mirror->data_offset ? rd_whole_blocks(RD_HEADER_MAX, block_size) : block_size;
		command.buf = member->copies[copy] = nvl_buf_get(&mirror->home->pool, command.len);
		command.data = command.buf ? command.buf->data : NULL;
	}
	nvl_rd_op_begin(&member->probe, rd_channel_of(mirror, mirror->home), RD_OP_PROBE, step_done);
	if (command.op == NVL_BDEV_FLUSH || command.buf)
		nvl_rd_op_send(&member->probe, slot_of(member), &command);
	nvl_rd_op_launch(&member->probe);
}

/* A write that the member still has must end first, or it could land after the resync of its blocks. */
static void consider(struct rd_member *member, const struct nvl_bdev *disk)
{
	struct rd_mirror *mirror = member->mirror;

	if (mirror->visits_ended < member->visit || nvl_load(disk->is_unavailable) ||
	    !nvl_rd_is_due(mirror, member->retry_at))
		return;
	if (nvl_bdev_in_flight(disk)) {
		uint64_t now = mirror->home->now, waited = now - NVL_MIN(member->failed_at, now);

		member->retry_at = now + MSEC + NVL_MIN(waited / 2, mirror->timeout / 8);
		nvl_rd_is_due(mirror, member->retry_at);
		return;
	}
	member->probe_step = FIRST_FLUSH;
	take_step(member);
}

void nvl_rd_run_probes(struct rd_mirror *mirror)
{
	unsigned returned = nvl_load(mirror->returned) ? rd_take(mirror->returned) : 0;

	for (unsigned slot = 0; slot < mirror->array.header.slot_count; slot++) {
		struct rd_member *member = &mirror->members[slot];

		if (returned & rd_bit(slot))
			member->retry_at = 0;
		if (mirror->is_closing)
			nvl_rd_stop_probe(member);
		else if (member->state == NVL_RAID_FAILED && !member->probe_step &&
			 !nvl_load(mirror->is_superseded))
			consider(member, mirror->disks[slot]);
	}
}
