/* Downloads and commits a firmware image. */
#include "nvme/raw.h"

#define GRANULARITY_UNIT (4 * KIB)
#define ANY_GRANULARITY 0xff
/* Replace the image of a slot that the controller chooses, and activate it at the next reset. */
#define COMMIT_FOR_NEXT_RESET (1U << 3)
#define COMMIT_TIMEOUT (600 * SEC)

static int choose_piece_size(struct nvl_nvme_ctrlr *ctrlr, size_t *size, struct nvl_error *err)
{
	struct nvl_id_ctrlr id;
	int rc = nvl_nvme_read_identify(ctrlr, NVL_CNS_CTRLR, 0, &id, err);

	if (rc)
		return rc;
	if (!(id.oacs & NVL_OACS_FIRMWARE))
		return nvl_fail(err, ENOTSUP, "%s %s takes no firmware updates", NVL_NVME_TITLE(ctrlr));
	*size = (size_t)(id.fwug && id.fwug != ANY_GRANULARITY ? id.fwug : 1) * GRANULARITY_UNIT;
	if (*size > ctrlr->id.max_transfer)
		return nvl_fail(err, ENOTSUP,
				"%s %s wants its firmware in pieces of %zu KiB, and a command can carry only "
				"%u bytes",
				NVL_NVME_TITLE(ctrlr), *size / KIB, ctrlr->id.max_transfer);
	return 0;
}

/* A reset makes the controller forget the pieces that it has, so it ends the download. */
static int download(struct nvl_nvme_ctrlr *ctrlr, const uint8_t *image, size_t size, size_t piece_size,
		    struct nvl_error *err)
{
	uint64_t resets = nvl_load(ctrlr->resets);

	for (size_t at = 0; at < size; at += piece_size) {
		uint32_t len = (uint32_t)NVL_MIN(piece_size, size - at);
		struct nvl_nvme_raw piece = {
			.sqe = { .opcode = NVL_OPC_FIRMWARE_DOWNLOAD,
				 .cdw10 = len / 4 - 1,
				 .cdw11 = (uint32_t)(at / 4) },
			.data = (void *)(image + at),
			.len = len,
		};
		int rc = nvl_nvme_send_raw(ctrlr, &piece, err);

		if (rc)
			return rc;
		if (nvl_nvme_raw_status(&piece))
			return nvl_fail(err, EIO, "%s %s refused byte %zu of the image, with status %#x",
					NVL_NVME_TITLE(ctrlr), at, nvl_nvme_raw_status(&piece));
		if (nvl_load(ctrlr->resets) != resets)
			return nvl_fail(err, ECONNRESET, "%s %s was reset during the download",
					NVL_NVME_TITLE(ctrlr));
	}
	return 0;
}

int nvl_nvme_commit_firmware(struct nvl_nvme_ctrlr *ctrlr, const void *image, size_t size, const char **needs,
			     struct nvl_error *err)
{
	struct nvl_nvme_raw commit = { .sqe = { .opcode = NVL_OPC_FIRMWARE_COMMIT,
						.cdw10 = COMMIT_FOR_NEXT_RESET },
				       .timeout = COMMIT_TIMEOUT };
	size_t piece_size = 0;
	int rc = choose_piece_size(ctrlr, &piece_size, err);

	if (!rc)
		rc = download(ctrlr, image, size, piece_size, err);
	if (rc) {
		nvl_error_prefix(err, "the firmware is unchanged: ");
		return rc;
	}
	rc = nvl_nvme_send_raw(ctrlr, &commit, err);
	if (rc)
		return rc;

	uint16_t status = nvl_nvme_raw_status(&commit);

	*needs = NULL;
	if (status == NVL_SC_NEEDS_CONVENTIONAL_RESET)
		*needs = "a conventional PCI reset";
	else if (status == NVL_SC_NEEDS_SUBSYSTEM_RESET)
		*needs = "an NVM subsystem reset";
	else if (status && status != NVL_SC_NEEDS_CTRLR_RESET)
		return nvl_fail(err, EIO, "the firmware is unchanged: %s %s refused %s (status %#x)",
				NVL_NVME_TITLE(ctrlr),
				status == NVL_SC_INVALID_IMAGE ? "the image as invalid"
							       : "to commit the image",
				status);
	return 0;
}
