#include "nvme/format.h"

#include "util/log.h"

#include <stdio.h>

#define BLOCK_SHIFT_MIN 9
#define BLOCK_SHIFT_MAX 16

unsigned nvl_nvme_format_index(const struct nvl_id_ns *id)
{
	return (id->flbas & 0xf) | (id->nlbaf > 15 ? (id->flbas >> 1) & 0x30 : 0);
}

static bool is_usable_size(uint8_t shift, uint32_t max_transfer)
{
	return shift >= BLOCK_SHIFT_MIN && shift <= BLOCK_SHIFT_MAX && 1U << shift <= max_transfer;
}

/* A controller inserts and strips protection information only if the metadata holds nothing else. A storage
 * tag would need a value that only the namespace's earlier user knows. */
static bool can_strip(unsigned type, uint16_t metadata_size, uint32_t elbaf)
{
	unsigned guard = NVL_ELBAF_PIF(elbaf);

	if (type < NVL_PI_TYPE_1 || type > NVL_PI_TYPE_3 || NVL_ELBAF_STS(elbaf))
		return false;
	return (guard == NVL_PIF_GUARD_16 && metadata_size == 8) ||
	       (guard == NVL_PIF_GUARD_64 && metadata_size == 16);
}

/* Prefers a format that keeps the block size. Returns -1 if there is none without metadata. */
static int find_plain_format(const struct nvl_id_ns *id, uint32_t max_transfer)
{
	uint8_t present = id->lbaf[nvl_nvme_format_index(id)].lbads;
	int best = -1;

	for (unsigned i = 0; i <= id->nlbaf && i < NVL_COUNT(id->lbaf); i++) {
		if (id->lbaf[i].ms || !is_usable_size(id->lbaf[i].lbads, max_transfer))
			continue;
		if (id->lbaf[i].lbads == present)
			return (int)i;
		best = best < 0 ? (int)i : best;
	}
	return best;
}

static void explain(const struct nvl_nvme_ctrlr *ctrlr, uint32_t max_transfer, const struct nvl_id_ns *id,
		    uint32_t elbaf, uint32_t nsid)
{
	unsigned format = nvl_nvme_format_index(id), type = id->dps & NVL_DPS_TYPE;
	int plain = find_plain_format(id, max_transfer);
	char protection[64] = "no protection information", remedy[160] = "it has no plain format";

	if (type)
		snprintf(protection, sizeof(protection), "protection information of type %u%s", type,
			 NVL_ELBAF_STS(elbaf) ? " with a storage tag" : "");
	if (plain >= 0)
		snprintf(remedy, sizeof(remedy),
			 "to erase it and make it plain, run nvlane-rpc bdev_nvme_format CONTROLLER %u "
			 "--lbaf %d",
			 nsid, plain);
	nvl_warn("%s %s: namespace %u is left out: its format %u has blocks of %" PRIu64
		 " bytes, with %u bytes of metadata and %s; %s",
		 NVL_NVME_TITLE(ctrlr), nsid, format, UINT64_C(1) << (id->lbaf[format].lbads & 63),
		 id->lbaf[format].ms, protection, remedy);
}

bool nvl_nvme_take_format(const struct nvl_nvme_ctrlr *ctrlr, uint32_t max_transfer,
			  const struct nvl_id_ns *id, uint32_t elbaf, struct nvl_nvme_ns *ns)
{
	unsigned format = nvl_nvme_format_index(id), type = id->dps & NVL_DPS_TYPE;
	uint16_t metadata_size = id->lbaf[format].ms;
	uint8_t shift = id->lbaf[format].lbads;
	bool has_usable_size =
		is_usable_size(shift, max_transfer) && id->nsze <= (uint64_t)INT64_MAX >> shift;

	if (!has_usable_size || (metadata_size && !can_strip(type, metadata_size, elbaf))) {
		explain(ctrlr, max_transfer, id, elbaf, ns->nsid);
		return false;
	}
	ns->block_shift = shift;
	if (!metadata_size)
		return true;
	ns->protection = (struct nvl_nvme_protection){
		.control = NVL_RW_PRACT | NVL_RW_CHECK_GUARD |
			   (type == NVL_PI_TYPE_3 ? 0 : NVL_RW_CHECK_REFERENCE),
		.type = (uint8_t)type,
		.has_long_tags = NVL_ELBAF_PIF(elbaf) == NVL_PIF_GUARD_64,
	};
	return true;
}
