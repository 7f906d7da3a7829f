/* An admin's own commands and firmware updates, against the model drive. The loopback tests have the rest. */
#include "model_drive.h"

#define SELF_TEST ((struct nvl_sqe){ .opcode = NVL_OPC_SELF_TEST })

static unsigned arrivals;

static bool keep_self_test(const struct nvl_sqe *sqe, NVL_UNUSED void *data)
{
	arrivals += sqe->opcode == NVL_OPC_SELF_TEST;
	return sqe->opcode == NVL_OPC_SELF_TEST;
}

static bool keep_io(NVL_UNUSED const struct nvl_sqe *sqe, NVL_UNUSED void *data)
{
	arrivals++;
	return true;
}

TEST(a_raw_command_that_times_out_is_taken_back_by_a_reset_and_not_repeated)
{
	for (unsigned is_io = 0; is_io < 2; is_io++) {
		struct nvl_nvme_raw raw = { .is_io = is_io, .sqe = SELF_TEST, .timeout = 10 * MSEC };

		if (is_io)
			raw.sqe = (struct nvl_sqe){ .opcode = NVL_OPC_VERIFY, .nsid = 1, .rw.slba = 500 };
		begin(NVL_ON_TIMEOUT_NONE, 0);
		arrivals = 0;
		drive.on_admin = keep_self_test;
		drive.on_io = keep_io;
		CHECK(nvl_nvme_send_raw(ctrlr, &raw, NULL) == -ETIMEDOUT);
		pass(SEC);
		CHECK(arrivals == 1 && ctrlr->resets == 1 && !ctrlr->raw && !ctrlr->queues[0]->outstanding);
		drive.on_io = NULL;
		CHECK(gives(NVL_OPC_READ, 0));
		end_drive();
	}
}

TEST(a_raw_command_that_never_had_its_turn_is_withdrawn_without_a_reset)
{
	struct nvl_nvme_raw raw = { .is_io = true,
				    .sqe = { .opcode = NVL_OPC_FLUSH, .nsid = 1 },
				    .timeout = 10 * MSEC };

	begin(NVL_ON_TIMEOUT_NONE, 0);
	arrivals = 0;
	drive.on_io = keep_io;
	submit(ENTRIES - 1, NVL_OPC_READ);
	CHECK(nvl_nvme_send_raw(ctrlr, &raw, NULL) == -ETIMEDOUT && !ctrlr->resets);
	for (uint16_t cid = 0; cid < ENTRIES - 1; cid++)
		answer(1, cid, 0);
	pass(SEC);
	CHECK(all_ended_with(ENTRIES - 1, 0) && arrivals == ENTRIES - 1);
	end_drive();
}

static uint8_t image[20 * KIB + 4], received[sizeof(image)];
static uint16_t commit_status;

static bool take_firmware(const struct nvl_sqe *sqe, void *data)
{
	struct nvl_id_ctrlr *id = data;

	if (sqe->opcode == NVL_OPC_IDENTIFY && sqe->cdw10 == NVL_CNS_CTRLR) {
		id->oacs = NVL_OACS_FIRMWARE;
		((uint8_t *)data)[319] = 2; /* pieces of 8 KiB */
	} else if (sqe->opcode == NVL_OPC_FIRMWARE_DOWNLOAD) {
		size_t at = (size_t)sqe->cdw11 * 4, len = (size_t)(sqe->cdw10 + 1) * 4;

		CHECK(!(at % (8 * KIB)) && (len == 8 * KIB || at + len == sizeof(image)));
		memcpy(received + at, data, len);
	} else if (sqe->opcode == NVL_OPC_FIRMWARE_COMMIT) {
		CHECK(sqe->cdw10 == 8 && !memcmp(received, image, sizeof(image)));
		arrivals++;
		answer(0, sqe->cid, commit_status);
		return true;
	}
	return false;
}

TEST(firmware_goes_to_a_drive_in_the_pieces_that_it_asks_for)
{
	static const uint16_t statuses[] = { 0, 0x111, 0x10b, 0x110, 0x107 };
	const char *needs = NULL;

	for (size_t at = 0; at < sizeof(image); at++)
		image[at] = (uint8_t)random_below(256);
	begin(NVL_ON_TIMEOUT_NONE, 0);
	CHECK(nvl_nvme_commit_firmware(ctrlr, image, sizeof(image), &needs, &(struct nvl_error){ 0 }) ==
	      -ENOTSUP);
	drive.on_admin = take_firmware;
	for (size_t i = 0; i < NVL_COUNT(statuses); i++) {
		memset(received, 0, sizeof(received));
		arrivals = 0;
		commit_status = statuses[i];

		int rc = nvl_nvme_commit_firmware(ctrlr, image, sizeof(image), &needs,
						  &(struct nvl_error){ 0 });

		CHECK(arrivals == 1 && rc == (i < 4 ? 0 : -EIO) && (rc || !needs == (i < 2)));
	}
	end_drive();
}
