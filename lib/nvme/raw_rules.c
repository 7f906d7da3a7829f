/* Which raw commands may be sent at all, and what they can do to namespaces. */
#include "nvme/raw.h"

#include "nvme/availability.h"

#define VENDOR_ADMIN_FIRST 0xc0
#define VENDOR_IO_FIRST 0x80
#define SELECT(sqe) ((sqe)->cdw10 & 0xf) /* of Namespace Management and Attachment; 0 creates or attaches */
#define FEATURE(sqe) ((sqe)->cdw10 & 0xff)
#define SECURE_ERASE(sqe) ((sqe)->cdw10 >> 9 & 7)

#define IS_AMONG(value, ...)                                                                                 \
	(memchr((const uint8_t[]){ __VA_ARGS__ }, (int)(value), sizeof((uint8_t[]){ __VA_ARGS__ })) != NULL)

/* These would take queues or events from the driver, or give the controller addresses of memory. */
static bool belongs_to_driver(const struct nvl_nvme_raw *raw)
{
	const struct nvl_sqe *sqe = &raw->sqe;

	if (raw->is_io)
		return sqe->opcode == NVL_OPC_FABRICS;
	if (sqe->opcode == NVL_OPC_SET_FEATURES)
		return IS_AMONG(FEATURE(sqe), NVL_FEAT_QUEUES, NVL_FEAT_EVENTS, NVL_FEAT_HOST_MEMORY,
				NVL_FEAT_KEEP_ALIVE, NVL_FEAT_HOST_BEHAVIOUR, NVL_FEAT_HOST_ID);
	return IS_AMONG(sqe->opcode, NVL_OPC_DELETE_SQ, NVL_OPC_CREATE_SQ, NVL_OPC_DELETE_CQ,
			NVL_OPC_CREATE_CQ, NVL_OPC_ABORT, NVL_OPC_ASYNC_EVENT, NVL_OPC_CONTROLLER_DATA_QUEUE,
			NVL_OPC_DOORBELL_BUFFER, NVL_OPC_FABRICS);
}

static uint64_t dwords(uint64_t counted_from_0)
{
	return (counted_from_0 + 1) * 4;
}

/* How many bytes the command's own fields ask for, or 0 if that is not known. */
static uint64_t admin_transfer(const struct nvl_sqe *sqe)
{
	switch (sqe->opcode) {
	case NVL_OPC_IDENTIFY:
	case NVL_OPC_NS_ATTACHMENT:
		return NVL_IDENTIFY_SIZE;
	case NVL_OPC_NS_MANAGEMENT:
		return SELECT(sqe) ? 0 : NVL_IDENTIFY_SIZE;
	case NVL_OPC_GET_LOG:
		return dwords((uint32_t)sqe->log.numdu << 16 | sqe->log.numdl);
	case NVL_OPC_FIRMWARE_DOWNLOAD:
	case NVL_OPC_DIRECTIVE_RECEIVE:
		return dwords(sqe->cdw10);
	case NVL_OPC_DIRECTIVE_SEND: /* most of its operations have no data, and say 0 */
		return sqe->cdw10 ? dwords(sqe->cdw10) : 0;
	case NVL_OPC_SECURITY_SEND:
	case NVL_OPC_SECURITY_RECEIVE:
		return sqe->cdw11;
	case NVL_OPC_GET_LBA_STATUS:
		return dwords(sqe->cdw12);
	default:
		return 0;
	}
}

static bool moves_blocks(const struct nvl_sqe *sqe)
{
	return IS_AMONG(sqe->opcode, NVL_OPC_READ, NVL_OPC_WRITE, NVL_OPC_COMPARE);
}

static uint64_t io_transfer(const struct nvl_sqe *sqe, const struct nvl_nvme_ns *ns)
{
	if (moves_blocks(sqe))
		return (uint64_t)(sqe->rw.nlb + 1U) << ns->block_shift;
	switch (sqe->opcode) {
	case NVL_OPC_DSM:
		return ((sqe->cdw10 & 0xff) + 1U) * sizeof(struct nvl_dsm_range);
	case NVL_OPC_COPY: /* the ranges of the odd-numbered formats have 8 more bytes */
		return ((sqe->cdw12 & 0xff) + 1U) *
		       (sizeof(struct nvl_copy_range) + (sqe->cdw12 & 0x100 ? 8 : 0));
	case NVL_OPC_REPORT:
		return dwords(sqe->cdw10);
	case NVL_OPC_IO_MANAGEMENT_RECEIVE:
		return dwords(sqe->cdw11);
	default:
		return 0;
	}
}

static int find_namespace(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_sqe *sqe, struct nvl_nvme_ns **out,
			  struct nvl_error *err)
{
	nvl_nvme_for_each_ns(ns, ctrlr) {
		if (!ns->nsid || ns->nsid != sqe->nsid || ns->gone)
			continue;
		*out = ns;
		/* Without PRACT the controller would follow the command's metadata pointer. */
		if (ns->protection.type && moves_blocks(sqe) &&
		    (sqe->opcode == NVL_OPC_COMPARE || !(sqe->rw.control & NVL_RW_PRACT)))
			return nvl_fail(err, EINVAL,
					"namespace %u has protection information, and no metadata can be "
					"transferred: send only Read and Write, with PRACT set",
					ns->nsid);
		return 0;
	}
	return nvl_fail(err, EINVAL, "%s %s has no namespace %u that takes I/O commands",
			NVL_NVME_TITLE(ctrlr), sqe->nsid);
}

int nvl_nvme_check_raw(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_raw *raw, struct nvl_nvme_ns **ns,
		       struct nvl_error *err)
{
	const struct nvl_sqe *sqe = &raw->sqe;
	unsigned direction = sqe->opcode & NVL_OPC_DIRECTION;

	nvl_assert_locked(&ctrlr->monitor.lock);
	if (belongs_to_driver(raw))
		return nvl_fail(err, EPERM, "opcode %#x%s is for the driver alone", sqe->opcode,
				sqe->opcode == NVL_OPC_SET_FEATURES ? " with this feature" : "");
	if (sqe->flags & NVL_SQE_FUSED)
		return nvl_fail(err, EINVAL, "a raw command cannot be fused");
	if (raw->len % 4 || raw->len > ctrlr->id.max_transfer)
		return nvl_fail(err, EINVAL, "the data has %u bytes; %s %s takes a multiple of 4, up to %u",
				raw->len, NVL_NVME_TITLE(ctrlr), ctrlr->id.max_transfer);
	if (raw->len && ctrlr->transport->is_fabric && direction != NVL_OPC_TO_CTRLR &&
	    direction != NVL_OPC_TO_HOST)
		return nvl_fail(err, EINVAL, "over a fabric, opcode %#x can carry no data", sqe->opcode);

	int rc = raw->is_io ? find_namespace(ctrlr, sqe, ns, err) : 0;

	if (rc)
		return rc;

	uint64_t wanted = raw->is_io ? io_transfer(sqe, *ns) : admin_transfer(sqe);

	if (wanted > raw->len)
		return nvl_fail(err, EINVAL,
				"the command transfers %" PRIu64 " bytes, but its data has only %u", wanted,
				raw->len);
	return 0;
}

/* A vendor's command is harmless only if the controller's Commands Supported and Effects log says so. */
static bool is_declared_harmless(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_raw *raw)
{
	struct nvl_effects_page effects = { 0 };
	struct nvl_nvme_raw get = {
		.sqe = { .opcode = NVL_OPC_GET_LOG,
			 .log = { .lid = NVL_PAGE_EFFECTS, .numdl = sizeof(effects) / 4 - 1 } },
		.data = &effects,
		.len = sizeof(effects),
	};
	struct nvl_id_ctrlr id;

	if (nvl_nvme_read_identify(ctrlr, NVL_CNS_CTRLR, 0, &id, NULL) || !(id.lpa & NVL_LPA_EFFECTS))
		return false;
	if (nvl_nvme_send_raw(ctrlr, &get, NULL) || nvl_nvme_raw_status(&get))
		return false;

	uint32_t effect = (raw->is_io ? effects.iocs : effects.acs)[raw->sqe.opcode];

	return effect & NVL_EFFECT_SUPPORTED &&
	       !(effect & (NVL_EFFECT_CHANGES_BLOCKS | NVL_EFFECT_CHANGES_NS | NVL_EFFECT_CHANGES_NS_LIST |
			   NVL_EFFECT_CHANGES_CTRLR));
}

/* Some controllers format or erase all of their namespaces, whichever the command names. */
static enum nvl_nvme_harm harm_of_format(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_sqe *sqe)
{
	uint8_t shared = NVL_FNA_FORMATS_ALL | (SECURE_ERASE(sqe) ? NVL_FNA_ERASES_ALL : 0);
	struct nvl_id_ctrlr id;

	if (nvl_nvme_read_identify(ctrlr, NVL_CNS_CTRLR, 0, &id, NULL) || id.fna & shared)
		return NVL_NVME_HARMS_ALL;
	return NVL_NVME_HARMS_NS;
}

static enum nvl_nvme_harm harm_of_feature(const struct nvl_sqe *sqe)
{
	if (IS_AMONG(FEATURE(sqe), NVL_FEAT_ARBITRATION, NVL_FEAT_POWER, NVL_FEAT_TEMPERATURE,
		     NVL_FEAT_WRITE_CACHE, NVL_FEAT_AUTONOMOUS_POWER, NVL_FEAT_TIMESTAMP,
		     NVL_FEAT_THERMAL_MANAGEMENT))
		return NVL_NVME_HARMLESS;
	return IS_AMONG(FEATURE(sqe), NVL_FEAT_ERROR_RECOVERY, NVL_FEAT_WRITE_PROTECTION)
		       ? NVL_NVME_HARMS_NS
		       : NVL_NVME_HARMS_ALL;
}

static enum nvl_nvme_harm harm_of_admin(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_sqe *sqe)
{
	if (IS_AMONG(sqe->opcode, NVL_OPC_GET_LOG, NVL_OPC_IDENTIFY, NVL_OPC_GET_FEATURES,
		     NVL_OPC_FIRMWARE_DOWNLOAD, NVL_OPC_SELF_TEST, NVL_OPC_KEEP_ALIVE,
		     NVL_OPC_DIRECTIVE_RECEIVE, NVL_OPC_SECURITY_RECEIVE, NVL_OPC_GET_LBA_STATUS))
		return NVL_NVME_HARMLESS;
	switch (sqe->opcode) {
	case NVL_OPC_SET_FEATURES:
		return harm_of_feature(sqe);
	case NVL_OPC_NS_MANAGEMENT:
		return SELECT(sqe) > 1 ? NVL_NVME_HARMS_ALL
		       : SELECT(sqe)   ? NVL_NVME_HARMS_NS
				       : NVL_NVME_NEEDS_RESCAN;
	case NVL_OPC_NS_ATTACHMENT:
		return SELECT(sqe) ? NVL_NVME_HARMS_NS : NVL_NVME_NEEDS_RESCAN;
	case NVL_OPC_FIRMWARE_COMMIT:
		return NVL_NVME_NEEDS_RESCAN;
	case NVL_OPC_FORMAT:
		return harm_of_format(ctrlr, sqe);
	default:
		return NVL_NVME_HARMS_ALL;
	}
}

static enum nvl_nvme_harm harm_of_io(const struct nvl_sqe *sqe)
{
	bool only_reads = IS_AMONG(sqe->opcode, NVL_OPC_FLUSH, NVL_OPC_READ, NVL_OPC_COMPARE, NVL_OPC_VERIFY,
				   NVL_OPC_REPORT, NVL_OPC_IO_MANAGEMENT_RECEIVE);

	if (sqe->opcode >= VENDOR_IO_FIRST)
		return NVL_NVME_HARMS_ALL;
	return only_reads ? NVL_NVME_HARMLESS : NVL_NVME_HARMS_NS;
}

int nvl_nvme_judge_raw(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_raw *raw, enum nvl_nvme_harm *harm,
		       struct nvl_error *err)
{
	const struct nvl_sqe *sqe = &raw->sqe;

	pthread_mutex_lock(&ctrlr->monitor.lock);

	int rc = nvl_nvme_check_raw(ctrlr, raw, &(struct nvl_nvme_ns *){ NULL }, err);

	pthread_mutex_unlock(&ctrlr->monitor.lock);
	if (rc)
		return rc;

	bool is_vendors = sqe->opcode >= (raw->is_io ? VENDOR_IO_FIRST : VENDOR_ADMIN_FIRST);

	if (is_vendors && is_declared_harmless(ctrlr, raw))
		*harm = NVL_NVME_HARMLESS;
	else
		*harm = raw->is_io ? harm_of_io(sqe) : harm_of_admin(ctrlr, sqe);
	if (*harm == NVL_NVME_HARMS_NS && (!sqe->nsid || sqe->nsid == NVL_NSID_ALL))
		*harm = NVL_NVME_HARMS_ALL;
	return 0;
}
