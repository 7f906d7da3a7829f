/* Reads the Identify data of a controller and its namespaces. */
#include "nvme/transport.h"

#include "nvme/format.h"
#include "spec/extensions.h"
#include "util/log.h"
#include "util/text.h"

#define VERSION_1_1 0x10100U
#define VERSION_1_3 0x10300U
#define SIZE_SHIFT_MAX 18    /* pages; larger limits are as good as none */
#define INTEL_STRIPE_SHIFT 3 /* where in the vendor's bytes of Identify Controller it is */

static int identify(struct nvl_nvme_ctrlr *ctrlr, enum nvl_cns cns, uint32_t nsid, struct nvl_error *err)
{
	struct nvl_sqe sqe = { .opcode = NVL_OPC_IDENTIFY, .nsid = nsid, .cdw10 = cns };

	memset(ctrlr->admin_data, 0, NVL_IDENTIFY_SIZE);
	return nvl_nvme_admin(ctrlr, "Identify", sqe, NVL_IDENTIFY_SIZE, NULL, err);
}

int nvl_nvme_read_identify(struct nvl_nvme_ctrlr *ctrlr, enum nvl_cns cns, uint32_t nsid, void *data,
			   struct nvl_error *err)
{
	pthread_mutex_lock(&ctrlr->monitor.lock);

	int rc = ctrlr->is_open ? identify(ctrlr, cns, nsid, err)
				: nvl_fail(err, ENOTCONN, "%s %s is away", NVL_NVME_TITLE(ctrlr));

	memcpy(data, ctrlr->admin_data, NVL_IDENTIFY_SIZE);
	pthread_mutex_unlock(&ctrlr->monitor.lock);
	nvl_nvme_wake_monitor(ctrlr);
	return rc;
}

static uint32_t capsule_data(const struct nvl_id_ctrlr *id)
{
	uint64_t size = (uint64_t)id->ioccsz * 16;

	return id->icdoff || size < sizeof(struct nvl_sqe)
		       ? 0
		       : (uint32_t)NVL_MIN(size - sizeof(struct nvl_sqe), (uint64_t)NVL_NVME_MAX_TRANSFER);
}

static uint32_t size_limit(uint8_t shift)
{
	return NVL_NVME_PAGE << (shift && shift < SIZE_SHIFT_MAX ? shift : SIZE_SHIFT_MAX);
}

/* A controller refuses I/O to a namespace with a 64-bit guard until the host says that it knows such formats.
 */
static int enable_extended_formats(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_identity *out,
				   struct nvl_error *err)
{
	struct nvl_sqe sqe = { .opcode = NVL_OPC_SET_FEATURES, .cdw10 = NVL_FEAT_HOST_BEHAVIOUR };
	struct nvl_host_behaviour behaviour = { .lbafee = 1 };

	memcpy(ctrlr->admin_data, &behaviour, sizeof(behaviour));

	int rc = nvl_nvme_admin(ctrlr, "Set Features", sqe, sizeof(behaviour), NULL, err);

	out->has_extended_formats = !rc;
	return rc == -EIO ? 0 : rc;
}

static int identify_ctrlr(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_identity *out, uint32_t *last_nsid,
			  struct nvl_error *err)
{
	const struct nvl_id_ctrlr *id = (const void *)ctrlr->admin_data;
	const struct nvl_id_ctrlr_nvm *limits = (const void *)ctrlr->admin_data;
	int rc = identify(ctrlr, NVL_CNS_CTRLR, 0, err);

	if (rc)
		return rc;
	nvl_text_unpad(out->serial, id->sn, sizeof(id->sn));
	nvl_text_unpad(out->model, id->mn, sizeof(id->mn));
	nvl_text_unpad(out->firmware, id->fr, sizeof(id->fr));
	out->vendor = id->vid;
	out->cntlid = id->cntlid;
	memcpy(out->ieee, id->ieee, sizeof(id->ieee));
	out->lpa = id->lpa;
	out->elpe = id->elpe;
	out->ctratt = id->ctratt;
	out->pels = id->pels;
	out->awun = id->awun;
	out->awupf = id->awupf;
	out->acwu = id->acwu;
	out->has_pairs = id->fuses & NVL_FUSES_COMPARE_AND_WRITE && id->oncs & NVL_ONCS_COMPARE;
	out->max_commands = id->maxcmd;
	ctrlr->link.capsule_data = capsule_data(id);
	nvl_nvme_note_path_traits(&ctrlr->link, id);
	ctrlr->link.takes_offsets = id->sgls & NVL_SGLS_OFFSETS;
	out->oncs = id->oncs;
	if (ctrlr->opts.avoid_write_zeroes || ctrlr->quirks & NVL_QUIRK_NO_WRITE_ZEROES)
		out->oncs &= ~NVL_ONCS_WRITE_ZEROES;
	/* A drive that does not state its stripe has one of its largest transfer. */
	if (ctrlr->quirks & NVL_QUIRK_STRIPES)
		out->stripe_size = size_limit(id->vs[INTEL_STRIPE_SHIFT] ?: id->mdts);
	out->has_extensions = ctrlr->transport->is_fabric &&
			      !memcmp(id->vs, NVL_EXTENSIONS_SIGNATURE, sizeof(NVL_EXTENSIONS_SIGNATURE));
	out->shutdown_us = id->rtd3e;
	out->has_cache = id->vwc & NVL_VWC_PRESENT;
	out->max_transfer = NVL_MIN(size_limit(id->mdts), NVL_NVME_MAX_TRANSFER);
	out->max_zeroes = size_limit(id->mdts);
	out->max_unmap_blocks = UINT32_MAX;
	*last_nsid = id->nn;
	rc = id->ctratt & NVL_CTRATT_EXTENDED_FORMATS ? enable_extended_formats(ctrlr, out, err) : 0;
	if (rc)
		return rc;

	/* Many controllers do not support this Identify data, so a failed command is no error. */
	rc = ctrlr->version >= VERSION_1_3 ? identify(ctrlr, NVL_CNS_SET_CTRLR, 0, err) : -EIO;
	if (!rc && limits->wzsl)
		out->max_zeroes = size_limit(limits->wzsl);
	if (!rc && limits->dmrsl)
		out->max_unmap_blocks = limits->dmrsl;
	if (!rc && limits->dmsl)
		out->max_unmap_blocks = (uint32_t)NVL_MIN(limits->dmsl, out->max_unmap_blocks);
	return rc == -EIO ? 0 : rc;
}

/* Takes the namespace's UUID if it has one. Returns -ENOTSUP for another command set, such as zoned. */
static int read_descriptors(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_ns *ns, struct nvl_error *err)
{
	bool has_them = ctrlr->version >= VERSION_1_3 && !(ctrlr->quirks & NVL_QUIRK_NO_DESCRIPTORS);
	int rc = has_them ? identify(ctrlr, NVL_CNS_DESCRIPTORS, ns->nsid, err) : -EIO;

	for (size_t at = 0;
	     !rc && at + sizeof(struct nvl_ns_descriptor) + sizeof(ns->uuid) <= NVL_IDENTIFY_SIZE;) {
		const struct nvl_ns_descriptor *descriptor = (const void *)(ctrlr->admin_data + at);

		if (!descriptor->nidl)
			break;
		if (descriptor->nidt == NVL_NID_UUID && !nvl_all_zero(descriptor->nid, sizeof(ns->uuid)))
			memcpy(&ns->uuid, descriptor->nid, sizeof(ns->uuid));
		if (descriptor->nidt == NVL_NID_COMMAND_SET && descriptor->nid[0])
			return -ENOTSUP;
		at += sizeof(*descriptor) + descriptor->nidl;
	}
	return rc == -EIO ? 0 : rc;
}

/* Returns the number of blocks at whose multiples commands are split, or 0. */
static uint32_t boundary(const struct nvl_nvme_identity *ctrlr, const struct nvl_id_ns *id, uint8_t shift)
{
	return nvl_is_power_of_2(id->noiob) ? id->noiob : ctrlr->stripe_size >> shift;
}

/* The size of the largest aligned unit of up to `limit` blocks that crosses none of the namespace's
 * boundaries, and that the queue sends as one command. All of the fields but NOIOB count from 0. */
static uint32_t aligned_unit(const struct nvl_nvme_identity *ctrlr, const struct nvl_id_ns *id, uint8_t shift,
			     uint32_t limit)
{
	uint32_t most = NVL_MIN(limit, ctrlr->max_transfer >> shift), blocks = 1;
	uint32_t boundaries = id->nabo | (id->nabsn ? id->nabsn + 1U : 0) |
			      (id->nabspf ? id->nabspf + 1U : 0) | boundary(ctrlr, id, shift);

	while (2 * blocks <= most && !(boundaries & blocks))
		blocks *= 2;
	return blocks << shift;
}

/* The unit must be atomic both in normal operation and at a loss of power. */
static uint32_t atomic_write_size(const struct nvl_nvme_identity *ctrlr, const struct nvl_id_ns *id,
				  uint8_t shift)
{
	bool has_own = id->nsfeat & NVL_NSFEAT_ATOMICS;
	uint32_t normal = has_own && id->nawun ? id->nawun : ctrlr->awun;
	uint32_t power_fail = has_own && id->nawupf ? id->nawupf : ctrlr->awupf;

	return aligned_unit(ctrlr, id, shift, NVL_MIN(normal, power_fail) + 1);
}

/* A controller need not refuse a longer pair than it has promised, and may run it without atomicity. */
static uint32_t pair_size(const struct nvl_nvme_identity *ctrlr, const struct nvl_id_ns *id, uint8_t shift)
{
	uint32_t promised = id->nsfeat & NVL_NSFEAT_ATOMICS && id->nacwu ? id->nacwu : ctrlr->acwu;

	return ctrlr->has_pairs ? aligned_unit(ctrlr, id, shift, promised + 1) : 0;
}

static void describe_namespace(const struct nvl_nvme_identity *ctrlr, const struct nvl_id_ns *id,
			       struct nvl_nvme_ns *ns)
{
	bool states_sizes = id->nsfeat & NVL_NSFEAT_PREFERRED_SIZES;
	uint8_t shift = ns->block_shift;

	ns->read_only = id->nsattr & NVL_NSATTR_WRITE_PROTECTED;
	ns->unmapped_reads_zero = (id->dlfeat & NVL_DLFEAT_READ_MASK) == NVL_DLFEAT_READS_ZERO;
	ns->physical_block_size = (states_sizes ? id->npwg + 1U : 1U) << shift;
	ns->atomic_write_size = atomic_write_size(ctrlr, id, shift);
	ns->discard_granularity = states_sizes ? (id->npdg + 1U) << shift : 0;
	ns->boundary = boundary(ctrlr, id, shift);
	/* A Compare cannot have the controller make up the protection information. */
	ns->pair_size = ns->protection.type ? 0 : pair_size(ctrlr, id, shift);
	ns->blocks = id->nsze;
}

/* Reads the extended part of the namespace's format, which is 0 if there is none. */
static int read_extended_format(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_id_ns *id, uint32_t nsid,
				uint32_t *elbaf, struct nvl_error *err)
{
	int rc = identify(ctrlr, NVL_CNS_SET_NS, nsid, err);

	*elbaf = rc ? 0 : ((const struct nvl_id_ns_nvm *)ctrlr->admin_data)->elbaf[nvl_nvme_format_index(id)];
	return rc == -EIO ? 0 : rc;
}

static int add_namespace(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_identity *out, uint32_t nsid,
			 struct nvl_error *err)
{
	int rc = identify(ctrlr, NVL_CNS_NS, nsid, err);
	const struct nvl_id_ns copy = *(const struct nvl_id_ns *)ctrlr->admin_data, *id = &copy;
	struct nvl_nvme_ns ns = { .nsid = nsid,
				  .has_other_hosts =
					  ctrlr->transport->is_fabric || id->nmic & NVL_NMIC_SHARED };
	uint32_t elbaf = 0;

	if (rc == -EIO)
		nvl_warn("%s %s: namespace %u is left out: Identify failed", NVL_NVME_TITLE(ctrlr), nsid);
	if (rc || !id->nsze)
		return rc == -EIO ? 0 : rc;
	if (out->has_extended_formats && id->dps & NVL_DPS_TYPE)
		rc = read_extended_format(ctrlr, id, nsid, &elbaf, err);
	if (rc || !nvl_nvme_take_format(ctrlr, out->max_transfer, id, elbaf, &ns))
		return rc;
	describe_namespace(out, id, &ns);
	memcpy(&ns.uuid, id->nguid, sizeof(ns.uuid));
	memcpy(&ns.eui64, id->eui64, sizeof(ns.eui64));
	/* A remote controller's serial number may change, so only its namespaces' identifiers can tell disks
	 * apart. Use the EUI-64 if there is no NGUID. */
	if (ctrlr->transport->is_fabric && nvl_uuid_is_null(&ns.uuid))
		memcpy(&ns.uuid, id->eui64, sizeof(id->eui64));
	rc = read_descriptors(ctrlr, &ns, err);
	if (rc == -ENOTSUP)
		nvl_warn("%s %s: namespace %u is left out: it is not a plain block device",
			 NVL_NVME_TITLE(ctrlr), nsid);
	else if (!rc)
		out->ns[out->ns_count++] = ns;
	return rc == -ENOTSUP ? 0 : rc;
}

int nvl_nvme_identify(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_identity *out, struct nvl_error *err)
{
	uint32_t active[NVL_NVME_MAX_NAMESPACES], last_nsid = 0;
	int rc = identify_ctrlr(ctrlr, out, &last_nsid, err);

	if (rc)
		return rc;
	rc = ctrlr->version >= VERSION_1_1 ? identify(ctrlr, NVL_CNS_ACTIVE_LIST, 0, err) : -EIO;
	memcpy(active, ctrlr->admin_data, sizeof(active));
	if (rc == -EIO) { /* there is no list of active namespaces, so try each ID */
		for (uint32_t i = 0; i < NVL_COUNT(active); i++)
			active[i] = i < last_nsid ? i + 1 : 0;
		rc = 0;
	}
	for (size_t i = 0; !rc && i < NVL_COUNT(active) && active[i] > (i ? active[i - 1] : 0); i++)
		if (active[i] != NVL_NSID_ALL)
			rc = add_namespace(ctrlr, out, active[i], err);
	return rc;
}
