/* Quirks, the times that a drive states, and protection information, against the model drive. */
#include "model_drive.h"

#include "util/clock.h"

#define VERSION_1_4 0x10400

static struct {
	uint8_t stripe_shift, mdts, dps;
	uint16_t metadata_size, noiob;
	uint32_t rtd3e, elbaf, crto;
	uint64_t takes; /* to become ready, or to shut down */
	uint64_t has_taken;
	bool has_extended_formats, knows_that_host_does;
	unsigned descriptor_requests;
	uint64_t least_pause; /* from a disable to the next read of a register */
	struct nvl_sqe seen[8];
	unsigned seen_count;
} habit;

static bool describe(const struct nvl_sqe *sqe, void *data)
{
	struct nvl_id_ctrlr *id = data;
	struct nvl_id_ns *ns = data;

	if (sqe->opcode == NVL_OPC_SET_FEATURES && sqe->cdw10 == NVL_FEAT_HOST_BEHAVIOUR)
		habit.knows_that_host_does = ((struct nvl_host_behaviour *)data)->lbafee;
	if (sqe->opcode != NVL_OPC_IDENTIFY)
		return false;
	if (sqe->cdw10 == NVL_CNS_CTRLR) {
		id->oncs = NVL_ONCS_WRITE_ZEROES | NVL_ONCS_COMPARE;
		id->fuses = NVL_FUSES_COMPARE_AND_WRITE;
		id->awun = id->awupf = 255;
		id->mdts = habit.mdts;
		id->rtd3e = habit.rtd3e;
		id->ctratt = habit.has_extended_formats ? NVL_CTRATT_EXTENDED_FORMATS : 0;
		((uint8_t *)data)[3075] = habit.stripe_shift;
	} else if (sqe->cdw10 == NVL_CNS_NS) {
		ns->dps = habit.dps;
		ns->lbaf[0].ms = habit.metadata_size;
		ns->noiob = habit.noiob;
	} else if (sqe->cdw10 == NVL_CNS_ACTIVE_LIST) {
		*(uint32_t *)data = 1;
	} else if (sqe->cdw10 == NVL_CNS_SET_NS) {
		((uint32_t *)data)[3] = habit.elbaf;
	}
	habit.descriptor_requests += sqe->cdw10 == NVL_CNS_DESCRIPTORS;
	return false;
}

static bool record(const struct nvl_sqe *sqe, NVL_UNUSED void *data)
{
	habit.seen[habit.seen_count++ % NVL_COUNT(habit.seen)] = *sqe;
	return false;
}

/* While the drive is busy, each look at its status makes a second pass for the driver. */
static bool read_register(enum nvl_register reg, uint32_t *value)
{
	bool is_busy = habit.has_taken < habit.takes && (habit.rtd3e ? drive.shut_down : drive.enabled);

	if (!drive.enabled && drive.configured_at)
		habit.least_pause = NVL_MIN(habit.least_pause, nvl_clock_now() - drive.configured_at);
	if (reg == NVL_REG_CSTS && is_busy) {
		habit.has_taken += SEC;
		ctrlr->monitor.stalled_for -= SEC;
		*value = drive.shut_down ? NVL_CSTS_READY | NVL_CSTS_SHUTTING_DOWN : 0;
		return true;
	}
	CHECK(reg != NVL_REG_CRTO || drive.cap & NVL_CAP_CRWMS);
	*value = reg == NVL_REG_VS ? VERSION_1_4 : habit.crto;
	return reg == NVL_REG_VS || reg == NVL_REG_CRTO;
}

static void plug_in_model(uint16_t vendor, uint16_t device)
{
	plug_in(NVL_ON_TIMEOUT_NONE, 0);
	habit = (typeof(habit)){ 0 };
	drive.on_admin = describe;
	drive.on_io = record;
	drive.on_read = read_register;
	nvl_nvme_find_quirks(ctrlr, vendor, device);
}

static void ignore_completion(NVL_UNUSED struct nvl_nvme_io *io)
{
}

/* Returns the number of commands that the I/O took. */
static unsigned run(uint8_t opcode, uint64_t lba, uint64_t blocks)
{
	static uint8_t data[128 * KIB];
	struct nvl_nvme_io io = { .ns = &ctrlr->id.ns[0],
				  .done = ignore_completion,
				  .opcode = opcode,
				  .lba = lba,
				  .blocks = blocks,
				  .data = data };

	habit.seen_count = 0;
	nvl_nvme_submit(ctrlr->queues[0], &io, now);
	pass(100 * MSEC);
	CHECK(!io.status && !io.commands && !io.blocks);
	return habit.seen_count;
}

TEST(a_drive_whose_write_zeroes_is_unsafe_gets_writes)
{
	for (uint16_t device = 0xa808; device <= 0xa809; device++) {
		plug_in_model(0x144d, device);
		REQUIRE(!attach_drive(NULL));
		CHECK(run(NVL_OPC_WRITE_ZEROES, 0, 8) == 1);
		CHECK(habit.seen[0].opcode == (device == 0xa809 ? NVL_OPC_WRITE : NVL_OPC_WRITE_ZEROES));
		end_drive();
	}
}

TEST(a_drive_that_needs_a_pause_after_a_disable_is_not_touched_in_it)
{
	plug_in_model(0x1c58, 0x0003);
	REQUIRE(!attach_drive(NULL));
	habit.least_pause = UINT64_MAX;
	CHECK(!nvl_nvme_reset(ctrlr, "slot", &(struct nvl_error){ 0 }));
	CHECK(habit.least_pause >= 2300 * MSEC && habit.least_pause != UINT64_MAX && gives(NVL_OPC_READ, 0));
	end_drive();
}

TEST(a_drive_that_needs_a_pause_after_a_pci_reset_gets_it)
{
	uint64_t opened_at = nvl_clock_now();

	plug_in_model(0x8086, 0x0953);
	REQUIRE(!attach_drive(NULL));
	CHECK(drive.configured_at - opened_at >= 2 * SEC);
	end_drive();
}

TEST(a_striped_drive_gets_no_command_across_a_stripe)
{
	static const struct {
		uint16_t device, noiob;
		uint8_t stripe_shift, mdts;
		uint32_t blocks; /* of a stripe */
	} cases[] = {
		{ 0x0a55, .stripe_shift = 2, .mdts = 5, .blocks = 32 },
		{ 0x0a55, .mdts = 3, .blocks = 64 },
		{ 0x0a55, .noiob = 16, .stripe_shift = 2, .blocks = 16 },
		{ 0x0a56, .stripe_shift = 2, .mdts = 5 },
	};

	for (size_t i = 0; i < NVL_COUNT(cases); i++) {
		uint32_t stripe = cases[i].blocks;

		plug_in_model(0x8086, cases[i].device);
		habit.noiob = cases[i].noiob;
		habit.stripe_shift = cases[i].stripe_shift;
		habit.mdts = cases[i].mdts;
		REQUIRE(!attach_drive(NULL));
		CHECK(run(NVL_OPC_WRITE, 3, stripe ?: 64) == (stripe ? 2 : 1));
		CHECK(!stripe || (habit.seen[1].rw.slba == stripe && habit.seen[1].rw.nlb == 2));
		CHECK(ctrlr->id.ns[0].atomic_write_size == (stripe ?: 256) * 512);
		end_drive();
	}
}

TEST(a_drive_that_hangs_on_descriptors_is_not_asked_for_them)
{
	for (uint16_t device = 0x2262; device <= 0x2263; device++) {
		plug_in_model(0x126f, device);
		REQUIRE(!attach_drive(NULL));
		CHECK(habit.descriptor_requests == (device == 0x2262) && ctrlr->id.ns_count == 1);
		end_drive();
	}
}

TEST(a_drive_has_the_longer_of_its_two_stated_times_to_become_ready)
{
	static const struct {
		uint64_t cap;
		uint32_t crto;
		unsigned seconds;
		int rc;
	} cases[] = {
		{ NVL_CAP_CRWMS | 255U << NVL_CAP_TIMEOUT_SHIFT, 320, 150, 0 },
		{ NVL_CAP_CRWMS | 40U << NVL_CAP_TIMEOUT_SHIFT, 2, 10, 0 },
		{ NVL_CAP_CRWMS | 4U << NVL_CAP_TIMEOUT_SHIFT, 100U << 16 | 10, 20, -EIO },
		{ 4U << NVL_CAP_TIMEOUT_SHIFT, 100, 20, -EIO },
	};

	for (size_t i = 0; i < NVL_COUNT(cases); i++) {
		plug_in_model(0, 0);
		drive.cap |= cases[i].cap;
		habit.crto = cases[i].crto;
		habit.takes = cases[i].seconds * SEC;

		int rc = attach_drive(NULL);

		CHECK(rc == cases[i].rc);
		if (!rc)
			end_drive();
	}
}

TEST(a_drive_has_its_stated_time_to_shut_down)
{
	for (unsigned stated = 1; stated <= 60; stated += 59) {
		plug_in_model(0, 0);
		habit.rtd3e = stated * 1000000;
		habit.takes = 45 * SEC;
		REQUIRE(!attach_drive(NULL));
		CHECK(nvl_nvme_shut_down(ctrlr) == (stated == 60));
		habit.takes = 0;
		end_drive();
	}
}

TEST(a_drive_may_come_back_from_a_reset_with_other_capabilities_that_suit_its_queues)
{
	struct nvl_error err;

	begin(NVL_ON_TIMEOUT_NONE, 0);
	drive.cap |= 7U << NVL_CAP_TIMEOUT_SHIFT | 0xff;
	CHECK(!nvl_nvme_reset(ctrlr, "slot", &err) && gives(NVL_OPC_READ, 0));
	drive.cap = NVL_CAP_NVM_COMMANDS | (ENTRIES - 2);
	CHECK(nvl_nvme_reset(ctrlr, "slot", &err) == -ESTALE);
	end_drive();
}

static bool say_paused(enum nvl_register reg, uint32_t *value)
{
	*value = NVL_CSTS_READY | NVL_CSTS_PAUSED;
	return reg == NVL_REG_CSTS && drive.stalls;
}

TEST(a_drive_that_activates_firmware_is_not_reset_for_a_minute)
{
	begin(NVL_ON_TIMEOUT_RESET, SEC);
	drive.on_read = say_paused;
	drive.stalls = true;
	submit(1, NVL_OPC_READ);
	pass(20 * SEC);
	CHECK(!ctrlr->resets && !ctrlr->aborts);
	ctrlr->monitor.stalled_for -= 60 * SEC;
	pass(SEC);
	CHECK(ctrlr->resets == 1 && all_ended_with(1, 0));
	end_drive();
}

TEST(protection_information_is_left_to_a_drive_that_can_insert_and_strip_it)
{
	const uint64_t lba = UINT64_C(0x512345678);

	for (unsigned round = 0; round < 12; round++) {
		bool is_long = round & 1, writes_zeros = round & 2;
		uint8_t type = (uint8_t)(1 + round / 4);
		uint16_t checked =
			NVL_RW_PRACT | NVL_RW_CHECK_GUARD | (type < 3 ? NVL_RW_CHECK_REFERENCE : 0);

		plug_in_model(0, 0);
		ctrlr->opts.avoid_write_zeroes = writes_zeros;
		habit.dps = type;
		habit.metadata_size = is_long ? 16 : 8;
		habit.elbaf = is_long ? 2 << 7 : 0;
		habit.has_extended_formats = is_long;
		REQUIRE(!attach_drive(NULL));
		CHECK(ctrlr->id.ns_count == 1 && habit.knows_that_host_does == is_long &&
		      !ctrlr->id.ns[0].pair_size);
		CHECK(run(NVL_OPC_READ, lba, 1) == 1 && habit.seen[0].rw.control == checked);
		CHECK(habit.seen[0].cdw14 == 0x12345678 && habit.seen[0].cdw3 == (is_long ? 5 : 0));
		CHECK(run(NVL_OPC_WRITE_ZEROES, lba, writes_zeros ? 513 : 65537) > 1);
		CHECK(habit.seen[1].rw.control == (writes_zeros ? checked : NVL_RW_PRACT));
		CHECK(habit.seen[1].cdw14 == (uint32_t)habit.seen[1].rw.slba && habit.seen[1].rw.slba > lba);
		end_drive();
	}
}

TEST(a_format_that_a_drive_cannot_strip_is_left_out)
{
	static const struct {
		uint8_t dps;
		uint16_t metadata_size;
		uint32_t elbaf;
	} cases[] = { { 0, 8, 0 }, { 1, 16, 0 }, { 1, 64, 2 << 7 }, { 1, 16, 1 << 7 | 16 },
		      { 1, 8, 4 }, { 4, 8, 0 } };

	for (size_t i = 0; i < NVL_COUNT(cases); i++) {
		plug_in_model(0, 0);
		habit.has_extended_formats = true;
		habit.dps = cases[i].dps;
		habit.metadata_size = cases[i].metadata_size;
		habit.elbaf = cases[i].elbaf;
		REQUIRE(!attach_drive(NULL));
		CHECK(!ctrlr->id.ns_count);
		end_drive();
	}
}
