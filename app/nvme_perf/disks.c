#include "disks.h"

#include "util/log.h"

#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_QUEUE_COMMANDS 511U
#define QUEUE_COMMANDS_MAX 4095U

/* The reactors that need queues to the drive that is being attached; nvl_drive_env passes no context. */
static bool needs_queues[NVL_MAX_REACTORS];

static bool is_used_on(NVL_UNUSED const char *name, unsigned reactor)
{
	return needs_queues[reactor];
}

/* Cores and disks are paired in order, and the shorter list starts again until the longer has ended. */
static bool are_paired(const struct host *host, unsigned disk_count, unsigned disk, unsigned reactor)
{
	unsigned fewer = NVL_MIN(disk_count, host->reactors.count);

	return host->options->use_every_core || (fewer && disk % fewer == reactor % fewer);
}

bool disk_is_driven_by(const struct disks *disks, unsigned disk, unsigned reactor)
{
	return are_paired(disks->host, disks->count, disk, reactor);
}

/* A local drive can be opened only once, however many -r name it. */
static bool share_a_controller(const struct transport_id *a, const struct transport_id *b)
{
	return a == b || (!a->is_remote && !b->is_remote && !strcmp(a->at.traddr, b->at.traddr));
}

static bool is_first_of_its_controller(const struct id_list *ids, const struct transport_id *id)
{
	for (const struct transport_id *earlier = ids->at; earlier < id; earlier++)
		if (share_a_controller(earlier, id))
			return false;
	return true;
}

static bool is_named(const struct id_list *ids, const struct transport_id *id, const struct nvl_nvme_ns *ns)
{
	for (const struct transport_id *other = id; other < ids->at + ids->count; other++)
		if (share_a_controller(id, other) && (!other->nsid || other->nsid == ns->nsid))
			return true;
	return false;
}

static int check_size(const struct nvl_nvme_ns *ns, const char *flag, uint64_t size, struct nvl_error *err)
{
	if (size % (1U << ns->block_shift))
		return nvl_fail(err, EINVAL, "%s %" PRIu64 " is not a multiple of its block size, %u", flag,
				size, 1U << ns->block_shift);
	if (size >> ns->block_shift > ns->blocks)
		return nvl_fail(err, EINVAL, "%s %" PRIu64 " is more than its size, %" PRIu64, flag, size,
				ns->blocks << ns->block_shift);
	return 0;
}

static int check_suitable(const struct options *options, const struct nvl_nvme_ns *ns, struct nvl_error *err)
{
	if (ns->read_only && options_write(options))
		return nvl_fail(err, EROFS, "it is write-protected");
	if (check_size(ns, "-o", options->io_size, err))
		return -EINVAL;
	return check_size(ns, "--bulk-writer", options->bulk_size, err);
}

/* Queues are made before a controller's namespaces are known, so those are counted in a visit of its own. */
static int count_disks(struct disks *disks, unsigned *counts, unsigned *total, struct nvl_error *err)
{
	for (unsigned i = 0; i < disks->ids.count; i++) {
		const struct transport_id *id = &disks->ids.at[i];
		struct nvl_nvme_ctrlr *ctrlr;

		if (!is_first_of_its_controller(&disks->ids, id))
			continue;

		int rc = host_open_admin(disks->host, id, &ctrlr, err);

		if (rc)
			return rc;
		for (const struct nvl_nvme_ns *ns = ctrlr->id.ns; ns < ctrlr->id.ns + ctrlr->id.ns_count;
		     ns++)
			counts[i] += is_named(&disks->ids, id, ns) &&
				     !check_suitable(disks->host->options, ns, NULL);
		*total += counts[i];
		nvl_nvme_detach(ctrlr);
	}
	return 0;
}

static int add_disk(struct disks *disks, struct nvl_controller *controller, const struct transport_id *id,
		    struct nvl_nvme_ns *ns, struct nvl_error *err)
{
	if (disks->count == DISKS_MAX)
		return nvl_fail(err, E2BIG,
				"there are more than %u namespaces; choose some with subnqn or ns",
				DISKS_MAX);

	struct disk *disk = &disks->at[disks->count];
	int rc = nvl_controller_create_bdev(controller, ns, &disk->bdev, err);

	if (rc)
		return rc;
	disks->count++;
	disk->id = id;
	disk->nsid = ns->nsid;
	disk->size = ns->blocks << ns->block_shift;
	disk->command_max = controller->ctrlr->id.max_transfer;
	disk->boundary = (uint64_t)ns->boundary << ns->block_shift;
	disk->identity = nvl_uuid_is_null(&ns->uuid) ? disk->bdev->uuid : ns->uuid;
	if (id->is_remote)
		snprintf(disk->name, sizeof(disk->name), "%s (addr:%s subnqn:%s) NSID %u", trtype_of(id),
			 id->at.traddr, id->at.subnqn, ns->nsid);
	else
		snprintf(disk->name, sizeof(disk->name), "PCIE (%s) NSID %u", id->at.traddr, ns->nsid);
	return 0;
}

static int add_disks(struct disks *disks, struct nvl_controller *controller, const struct transport_id *id,
		     struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *ctrlr = controller->ctrlr;
	struct nvl_error reason;
	unsigned named = 0;
	int rc = 0;

	for (struct nvl_nvme_ns *ns = ctrlr->id.ns; !rc && ns < ctrlr->id.ns + ctrlr->id.ns_count; ns++) {
		if (!is_named(&disks->ids, id, ns))
			continue;
		named++;
		if (check_suitable(disks->host->options, ns, &reason))
			nvl_warn("namespace %u of %s is left out: %s", ns->nsid, ctrlr->address,
				 reason.message);
		else
			rc = add_disk(disks, controller, id, ns, err);
	}
	if (!named && id->nsid)
		nvl_warn("%s has no namespace %u; --identify lists them", ctrlr->address, id->nsid);
	else if (!named)
		nvl_warn("%s has no namespaces", ctrlr->address);
	return rc;
}

static uint32_t queue_commands(const struct options *options)
{
	uint64_t depth = options->depth + (options->bulk_size ? options->bulk_depth : 0);

	if (options->queue_entries)
		return (uint32_t)options->queue_entries - 1;
	return (uint32_t)NVL_MIN(NVL_MAX(depth, DEFAULT_QUEUE_COMMANDS), QUEUE_COMMANDS_MAX);
}

static int attach(struct disks *disks, unsigned index, struct nvl_error *err)
{
	const struct options *options = disks->host->options;
	const struct transport_id *id = &disks->ids.at[index];
	struct nvl_controller_opts opts = { .at = id->at,
					    .queues_per_core = (uint32_t)options->queues_per_core,
					    .io_queue_size = queue_commands(options),
					    .separate_write_queues = options->separate_write_queues };

	snprintf(opts.name, sizeof(opts.name), "Nvme%u", index);
	snprintf(opts.trtype, sizeof(opts.trtype), "%s", trtype_of(id));

	int rc = nvl_controller_opts_settle(&opts, false, err);

	if (!rc)
		rc = nvl_controller_attach(&opts, &disks->env, &disks->controllers[index], err);
	if (rc)
		return rc;

	struct nvl_controller *controller = disks->controllers[index];
	unsigned room = controller->ctrlr->queues[0]->entries - 1U;

	if (options->depth > room * options->queues_per_core)
		nvl_notice("a queue of %s holds %u commands, so some I/O waits in the host, which counts as "
			   "latency; -P adds queues",
			   controller->ctrlr->address, room);
	rc = add_disks(disks, controller, id, err);
	return rc ? rc : nvl_controller_start(controller, err);
}

int disks_attach(struct disks *disks, struct host *host, struct nvl_error *err)
{
	unsigned counts[CONTROLLERS_MAX] = { 0 }, total = 0;

	disks->host = host;
	disks->env =
		(struct nvl_controller_env){ &host->reactors, &host->sockets, &host->nvme_opts, is_used_on };

	int rc = search_controllers(host, &disks->ids, err);
	bool all_use_all =
		host->options->use_every_core || host->reactors.count == 1 || disks->ids.count == 1;

	if (!rc && !all_use_all)
		rc = count_disks(disks, counts, &total, err);
	for (unsigned i = 0; !rc && i < disks->ids.count; i++) {
		for (unsigned reactor = 0; reactor < host->reactors.count; reactor++) {
			needs_queues[reactor] = all_use_all;
			for (unsigned disk = disks->count; disk < disks->count + counts[i]; disk++)
				needs_queues[reactor] |= are_paired(host, total, disk, reactor);
		}
		if (is_first_of_its_controller(&disks->ids, &disks->ids.at[i]))
			rc = attach(disks, i, err);
	}
	if (!rc && !disks->count)
		return nvl_fail(err, ENODEV, "no namespace can take this workload");
	return rc;
}

bool disks_have_io_in_flight(const struct disks *disks)
{
	nvl_reactors_sync(&disks->host->reactors); /* an I/O counts until its callback has returned */
	for (unsigned i = 0; i < disks->count; i++)
		if (nvl_bdev_in_flight(disks->at[i].bdev))
			return true;
	return false;
}

void disks_detach(struct disks *disks)
{
	for (unsigned i = 0; i < disks->count; i++)
		nvl_bdev_destroy(disks->at[i].bdev);
	for (unsigned i = 0; i < disks->ids.count; i++)
		if (disks->controllers[i])
			nvl_controller_detach(disks->controllers[i]);
	free(disks->ids.at);
}
