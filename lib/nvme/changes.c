/* Checks that a controller and its namespaces are still the same after a reset, a reconnect or a notice.
 * Failing I/O is better than writing to another disk's blocks. */
#include "nvme/transport.h"

#include "nvme/availability.h"
#include "nvme/cache.h"
#include "nvme/head.h"
#include "util/log.h"

#include <stdlib.h>

/* A namespace of a PCIe drive may have no identifier. One that has become smaller must have been made anew.
 */
static bool is_same(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ns *old,
		    const struct nvl_nvme_ns *now)
{
	if (old->nsid != now->nsid || old->block_shift != now->block_shift ||
	    !nvl_uuid_equal(&old->uuid, &now->uuid))
		return false;
	if (memcmp(&old->protection, &now->protection, sizeof(old->protection)) != 0)
		return false;
	return ctrlr->transport->is_fabric ||
	       (!old->care.is_replaced && old->eui64 == now->eui64 && old->blocks <= now->blocks);
}

static const struct nvl_nvme_ns *find_nsid(const struct nvl_nvme_identity *now, uint32_t nsid)
{
	for (const struct nvl_nvme_ns *ns = now->ns; ns < now->ns + now->ns_count; ns++)
		if (ns->nsid == nsid)
			return ns;
	return NULL;
}

static bool is_known(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ns *now)
{
	for (unsigned i = 0; i < ctrlr->id.ns_count; i++)
		if (is_same(ctrlr, &ctrlr->id.ns[i], now))
			return true;
	return false;
}

static int check_same_drive(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_identity *now,
			    struct nvl_error *err)
{
	const struct nvl_nvme_identity *old = &ctrlr->id;

	if (now->vendor != old->vendor || strcmp(now->model, old->model) != 0 ||
	    strcmp(now->serial, old->serial) != 0)
		return nvl_fail(err, ESTALE, "the drive at %s is %s with serial %s, not %s with serial %s",
				ctrlr->address, now->model, now->serial, old->model, old->serial);
	/* A drive that has stayed with us goes on serving its other namespaces. */
	if (!ctrlr->is_lost)
		return 0;
	for (const struct nvl_nvme_ns *ns = old->ns; ns < old->ns + old->ns_count; ns++) {
		const struct nvl_nvme_ns *found = find_nsid(now, ns->nsid);

		if (ns->nsid && !ns->gone && !(found && is_same(ctrlr, ns, found)))
			return nvl_fail(err, ESTALE, "namespace %u of drive %s is gone or has been formatted",
					ns->nsid, ctrlr->address);
	}
	return 0;
}

static int check_limits(const struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_identity *now,
			struct nvl_error *err)
{
	const struct nvl_nvme_identity *old = &ctrlr->id;
	bool has_lower_limit = now->max_transfer < old->max_transfer || now->max_zeroes < old->max_zeroes;
	bool gained_cache = now->has_cache && !old->has_cache;
	bool lost_command = old->oncs & ~now->oncs & (NVL_ONCS_DSM | NVL_ONCS_WRITE_ZEROES);

	if (has_lower_limit || gained_cache || lost_command)
		return nvl_fail(err, ESTALE, "%s %s has changed its limits or features",
				NVL_NVME_TITLE(ctrlr));
	return 0;
}

static void add_entry(struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ns *ns)
{
	struct nvl_nvme_identity *table = &ctrlr->id;
	unsigned at = 0;

	while (at < table->ns_count && table->ns[at].nsid)
		at++;
	if (at == NVL_NVME_MAX_NAMESPACES) {
		nvl_warn_limited("%s %s: namespace %u is left out: there are too many", NVL_NVME_TITLE(ctrlr),
				 ns->nsid);
		return;
	}
	memcpy(&table->ns[at], ns, offsetof(struct nvl_nvme_ns, cache));
	table->ns_count += at == table->ns_count;
}

static void follow_namespaces(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_identity *now)
{
	for (struct nvl_nvme_ns *ns = ctrlr->id.ns; ns < ctrlr->id.ns + ctrlr->id.ns_count; ns++) {
		const struct nvl_nvme_ns *found = find_nsid(now, ns->nsid);
		const struct nvl_nvme_ns *same = found && is_same(ctrlr, ns, found) ? found : NULL;

		ns->care.is_replaced |= found && !same;
		if (!same && ns->nsid && !ns->gone)
			nvl_warn_limited("%s %s: namespace %u is gone, or has other identifiers or "
					 "blocks; its I/O fails",
					 NVL_NVME_TITLE(ctrlr), ns->nsid);
		if (same) {
			ns->blocks = same->blocks;
			nvl_store(ns->pair_size, same->pair_size);
		}
		if (same && ns->gone)
			nvl_nvme_doubt_cache(ns);
		nvl_store(ns->gone, !same);
	}
	for (const struct nvl_nvme_ns *ns = now->ns; ns < now->ns + now->ns_count; ns++)
		if (!is_known(ctrlr, ns))
			add_entry(ctrlr, ns);
	nvl_store(ctrlr->id.cntlid, now->cntlid);
	ctrlr->link.namespaces_changed = true;
	nvl_nvme_bar_changing(ctrlr);
}

int nvl_nvme_check_identity(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	if (nvl_nvme_is_head(ctrlr)) /* each of its paths checks for itself */
		return 0;

	struct nvl_nvme_identity *now = calloc(1, sizeof(*now));
	int rc = now ? nvl_nvme_identify(ctrlr, now, err) : nvl_fail_no_memory(err);

	if (!rc && !ctrlr->transport->is_fabric)
		rc = check_same_drive(ctrlr, now, err);
	if (!rc)
		rc = check_limits(ctrlr, now, err);
	if (!rc) {
		/* This limit counts blocks, so a format of any namespace can change it. */
		nvl_store(ctrlr->id.max_unmap_blocks, now->max_unmap_blocks);
		nvl_store(ctrlr->id.has_extensions, now->has_extensions);
		nvl_nvme_note_firmware(ctrlr, now->firmware);
		follow_namespaces(ctrlr, now);
	}
	free(now);
	return rc;
}
