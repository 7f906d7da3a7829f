/* Namespaces. Each remembers the size and identifiers of its disk, so that hosts find it unchanged while that
 * disk is late. */
#include "config/kinds.h"

#include "config/record.h"
#include "config/reservations.h"
#include "config/takeover.h"
#include "target/heritage.h"
#include "util/log.h"
#include "util/text.h"

#define PARAM(kind, field, ...) NVL_PARAM(kind, struct nvl_namespace_params, field, __VA_ARGS__)
#define SEEN(kind, field, ...)                                                                               \
	{                                                                                                    \
		.name = #field, .type = NVL_PARAM_##kind, .flags = NVL_SAVE_IF_SET, .help = "",              \
		.offset = offsetof(struct nvl_namespace_params, seen.field),                                 \
		.size = sizeof(((struct nvl_bdev_profile *)0)->field), __VA_ARGS__                           \
	}

const struct nvl_param nvl_namespace_params[] = {
	PARAM(TEXT, nqn, .flags = NVL_REQUIRED, .help = "The subsystem"),
	PARAM(OBJECT, namespace, .flags = NVL_REQUIRED, .members = nvl_ns_params, .help = "The namespace"),
	NVL_PARAMS_END,
};

static const struct nvl_param seen_params[] = {
	SEEN(UUID, uuid),
	SEEN(UINT, blocks),
	SEEN(UINT, block_size, .max = NVL_BDEV_BLOCK_MAX),
	SEEN(UINT, physical_block_size),
	SEEN(UINT, atomic_write_size),
	SEEN(UINT, discard_granularity),
	SEEN(BOOL, read_only),
	SEEN(BOOL, is_thin),
	SEEN(BOOL, unmapped_reads_zero),
	SEEN(BOOL, shared),
	SEEN(BOOL, has_other_hosts),
	SEEN(BOOL, writes_if_equal),
	NVL_PARAMS_END,
};

static struct nvl_id id_of(const char *nqn, uint32_t nsid)
{
	return nvl_id_of(NVL_NAMESPACE, "%s\t%u", nqn, nsid);
}

static struct nvl_id key_of(const void *params)
{
	const struct nvl_namespace_params *ns = params;

	return id_of(ns->nqn, ns->namespace.nsid);
}

static bool is_taken(const struct nvl_config *config, const char *nqn, uint32_t nsid)
{
	struct nvl_id id = id_of(nqn, nsid);
	const struct nvl_name *name = config ? nvl_config_find_name(config, &id) : NULL;

	/* An ID is also taken while hosts are listed for it, or they would be shown another namespace than
	 * the missing one that was meant. */
	return name && (name->object || (config->target && !nvl_list_empty(&name->links)));
}

/* The ID that the running target, `base`, already gives this disk in this subsystem, or 0. */
static uint32_t nsid_in_base(const struct nvl_config *base, const struct nvl_namespace_params *params)
{
	struct nvl_id id = nvl_id_of(NVL_DISK, "%s", params->namespace.bdev_name);
	const struct nvl_name *disk = base ? nvl_config_find_name(base, &id) : NULL;

	if (!disk)
		return 0;
	nvl_list_for_each(link, &disk->links, struct nvl_link, in_name) {
		const struct nvl_namespace_params *other = link->from->params;

		if (link->from->kind == &nvl_namespace_kind && !strcmp(other->nqn, params->nqn))
			return other->namespace.nsid;
	}
	return 0;
}

/* The lowest free ID. In a file that is applied, a namespace keeps the ID that it has, and a new one takes no
 * ID that is in use, so that inserting a line disturbs no host. */
static uint32_t choose_nsid(struct nvl_object *subsystem, const struct nvl_namespace_params *params)
{
	const struct nvl_config *config = subsystem->config;
	uint32_t *lowest = &subsystem->next_nsid, kept = nsid_in_base(config->base, params);

	*lowest = NVL_MAX(*lowest, 1);
	while ((subsystem->live && nvl_ns_find(subsystem->live, *lowest)) ||
	       is_taken(config, params->nqn, *lowest))
		++*lowest;

	uint32_t nsid = kept && !is_taken(config, params->nqn, kept) ? kept : *lowest;

	while (nsid != kept &&
	       (is_taken(config->base, params->nqn, nsid) || is_taken(config, params->nqn, nsid)))
		nsid++;
	subsystem->has_moved_nsids |= nsid != *lowest;
	return nsid;
}

static void settle(struct nvl_change *change, NVL_UNUSED const struct nvl_kind *kind, void *arg)
{
	struct nvl_namespace_params *params = arg;
	struct nvl_ns_opts *ns = &params->namespace;
	struct nvl_id id = nvl_id_of(NVL_SUBSYSTEM, "%s", params->nqn);
	struct nvl_object *subsystem = nvl_config_find(change->config, &id);

	nvl_disk_settle_name(change, ns->bdev_name, sizeof(ns->bdev_name));
	if (!subsystem) { /* a check goes on, and must not take two such namespaces for one */
		ns->nsid = ns->nsid ?: UINT32_MAX - (uint32_t)change->config->last_serial;
		return;
	}

	const struct nvl_subsystem_opts *opts = subsystem->params;

	if (!ns->nsid) {
		ns->nsid = choose_nsid(subsystem, params);
		if (ns->nsid > opts->max_namespaces && opts->max_namespaces && !subsystem->is_faulty)
			nvl_refuse(change, "nsid", ENOSPC,
				   "%s already has its max_namespaces, %u; create it with more", params->nqn,
				   opts->max_namespaces);
	}
	if (ns->anagrpid && !opts->ana_reporting && !change->is_quiet)
		nvl_notice(
			"nvmf_subsystem_add_ns: anagrpid has no effect (the subsystem has no ana_reporting)");
	ns->anagrpid = ns->anagrpid ?: nvl_ana_default_group(opts, ns->nsid);
}

static struct nvl_bdev_profile profile_of(const struct nvl_object *object)
{
	const struct nvl_namespace_params *params = object->params;
	const struct nvl_object *disk = nvl_object_needed(object, NVL_DISK);

	return disk && (nvl_disk_bdev(disk) || !params->seen.blocks) ? nvl_disk_profile(disk) : params->seen;
}

/* A host takes two namespaces with one identifier for two paths to the same data. */
static void link_identifier(struct nvl_change *change, struct nvl_object *object, const char *param,
			    const uint8_t *bytes, size_t count)
{
	const struct nvl_namespace_params *params = object->params;
	char hex[2 * sizeof(struct nvl_uuid) + 1];

	nvl_hex_format(hex, bytes, count);
	if (!nvl_all_zero(bytes, count))
		nvl_link(change, object, NVL_CARRIES, param,
			 nvl_id_of(NVL_LABEL, "%s\t%s\t%s", param, params->nqn, hex));
}

static void needs(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_ns_opts *ns = &((const struct nvl_namespace_params *)object->params)->namespace;

	nvl_link(change, object, NVL_OWNS, "bdev_name", nvl_id_of(NVL_DISK, "%s", ns->bdev_name));

	struct nvl_uuid uuid = nvl_uuid_is_null(&ns->uuid) ? profile_of(object).uuid : ns->uuid;

	link_identifier(change, object, "uuid", uuid.bytes, sizeof(uuid.bytes));
	if (!ns->no_nguid)
		link_identifier(change, object, "nguid",
				nvl_all_zero(ns->nguid, sizeof(ns->nguid)) ? uuid.bytes : ns->nguid,
				sizeof(ns->nguid));
	link_identifier(change, object, "eui64", ns->eui64, sizeof(ns->eui64));
}

static void check_unique(struct nvl_change *change, const struct nvl_object *object)
{
	for (const struct nvl_link *link = object->links; link; link = link->next) {
		struct nvl_id id = nvl_id_of_name(link->to);
		const struct nvl_object *twin =
			link->role == NVL_CARRIES ? nvl_object_rival(object, &id) : NULL;

		if (!twin)
			continue;

		const struct nvl_namespace_params *other = twin->params;

		if (strcmp(other->namespace.bdev_name,
			   ((struct nvl_namespace_params *)object->params)->namespace.bdev_name) != 0)
			nvl_refuse(change, link->param, EEXIST,
				   "namespace %u of %s has the same %s; give this one another",
				   other->namespace.nsid, other->nqn, link->param);
		return; /* with the same disk, that is the mistake */
	}
}

static void check(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_namespace_params *params = object->params;
	const struct nvl_ns_opts *ns = &params->namespace;
	const struct nvl_object *subsystem = nvl_object_needed(object, NVL_SUBSYSTEM);
	const struct nvl_subsystem_opts *opts = subsystem && !subsystem->is_faulty ? subsystem->params : NULL;
	struct nvl_bdev_profile disk = profile_of(object);

	if (subsystem && subsystem->kind->is_permanent)
		nvl_refuse(change, "nqn", EINVAL,
			   "nqn '%s' is the discovery subsystem, which has no namespaces", params->nqn);
	else if (opts && ns->nsid > opts->max_namespaces)
		nvl_refuse(change, "nsid", EINVAL, "nsid %u is above the max_namespaces of %s, %u", ns->nsid,
			   params->nqn, opts->max_namespaces);
	if (disk.block_size && !nvl_is_power_of_2(disk.block_size))
		nvl_refuse(change, "bdev_name", EINVAL,
			   "bdev '%s' has block_size %u, and NVMe needs a power of 2", ns->bdev_name,
			   disk.block_size);
	if (ns->no_nguid && !nvl_all_zero(ns->nguid, sizeof(ns->nguid)))
		nvl_refuse(change, "no_nguid", EINVAL,
			   "no_nguid and nguid exclude each other; leave one out");
	if (*ns->ptpl_file && disk.shared)
		nvl_refuse(change, "ptpl_file", EINVAL,
			   "bdev '%s' is shared with other daemons, and so has no reservations; leave "
			   "ptpl_file out",
			   ns->bdev_name);
	if (opts && opts->ana_reporting)
		nvl_check_ana_group(change, subsystem, "anagrpid", ns->anagrpid);
	check_unique(change, object);
}

static void inherit(NVL_UNUSED const struct nvl_kind *kind, void *arg, const struct nvl_object *old)
{
	struct nvl_namespace_params *params = arg;
	const struct nvl_namespace_params *before = old->params;

	if (!strcmp(params->namespace.bdev_name, before->namespace.bdev_name))
		params->seen = before->seen;
}

static void forget(const struct nvl_object *object)
{
	struct nvl_object *subsystem = nvl_object_needed(object, NVL_SUBSYSTEM);

	nvl_reservations_retire(object);
	if (subsystem)
		subsystem->next_nsid =
			NVL_MIN(subsystem->next_nsid,
				((struct nvl_namespace_params *)object->params)->namespace.nsid);
}

static int create(struct nvl_change *change, struct nvl_object *object)
{
	struct nvl_namespace_params *params = object->params;
	struct nvl_uuid disk = profile_of(object).uuid;
	char file[NVL_RESERVATIONS_PATH_SIZE];
	int rc = nvl_namespace_check_takeover(object, change->err)
			 ?: nvl_reservations_prepare(object, &disk, file, change->err);

	if (!rc)
		rc = nvl_target_add_ns(object->config->target, nvl_live_subsystem_of(object),
				       &params->namespace, *file ? file : NULL, change->err);
	if (!rc)
		params->seen = profile_of(object);
	return rc;
}

void nvl_namespace_note_disk(struct nvl_object *namespace)
{
	((struct nvl_namespace_params *)namespace->params)->seen = profile_of(namespace);
	nvl_record_store(namespace);
}

/* Linux drops a block device whose namespace has gone, so the namespace is there even while its disk is not.
 */
static bool reserve(struct nvl_object *object)
{
	const struct nvl_namespace_params *params = object->params;
	const struct nvl_object *subsystem = nvl_object_needed(object, NVL_SUBSYSTEM);
	struct nvl_bdev_profile profile = params->seen.blocks ? params->seen : profile_of(object);
	struct nvl_error err;
	struct nvl_change probe = { .config = object->config, .err = &err };
	struct nvl_bdev *absent;

	check(&probe, object);
	if (probe.rc || !subsystem || subsystem->state != NVL_OBJECT_LIVE ||
	    (profile.block_size && !nvl_is_power_of_2(profile.block_size)) ||
	    nvl_absent_create(params->namespace.bdev_name, &profile, &object->config->target->reactors,
			      &absent, &err))
		return false;
	if (nvl_heritage_awaits(object->config->target, params->namespace.bdev_name))
		nvl_bdev_set_availability(absent, NVL_BDEV_BACK);
	if (!nvl_ns_add(subsystem->live, absent, &params->namespace, NULL, &err))
		return true;
	nvl_bdev_destroy(absent);
	return false;
}

static int update(struct nvl_object *object, NVL_UNUSED const struct nvl_object *old,
		  NVL_UNUSED struct nvl_error *err)
{
	const struct nvl_ns_opts *ns = &((const struct nvl_namespace_params *)object->params)->namespace;
	struct nvl_subsystem *subsystem = nvl_live_subsystem_of(object);

	if (subsystem->ana_groups)
		nvl_ana_set_group(subsystem, nvl_ns_find(subsystem, ns->nsid), ns->anagrpid);
	nvl_reactors_sync(&object->config->target->reactors);
	return 0;
}

static int remove_namespace(struct nvl_object *object, struct nvl_error *err)
{
	return nvl_target_remove_ns(object->config->target, nvl_live_subsystem_of(object),
				    ((const struct nvl_namespace_params *)object->params)->namespace.nsid, 0,
				    err);
}

const struct nvl_kind nvl_namespace_kind = {
	.family = NVL_NAMESPACE,
	.method = "nvmf_subsystem_add_ns",
	.params = nvl_namespace_params,
	.size = sizeof(struct nvl_namespace_params),
	.seen = seen_params,
	.mutable = NVL_CHOICES("anagrpid"),
	.may_wait = true,
	.settle = settle,
	.key = key_of,
	.needs = needs,
	.check = check,
	.inherit = inherit,
	.forget = forget,
	.create = create,
	.reserve = reserve,
	.update = update,
	.remove = remove_namespace,
};

int nvl_namespace_check_nsid(struct nvl_change *change, const char *nqn)
{
	struct nvl_id id = nvl_id_of(NVL_SUBSYSTEM, "%s", nqn);
	const struct nvl_object *subsystem = nvl_config_find(change->config, &id);

	if (!subsystem || !subsystem->has_moved_nsids)
		return 0;
	return nvl_refuse(
		change, "nsid", EINVAL,
		"the file would number the namespaces of %s otherwise than the target has, so it is unclear "
		"which one is meant; give each its nsid",
		nqn);
}

struct nvl_object *nvl_namespace_get(struct nvl_change *change, const char *nqn, uint32_t nsid)
{
	struct nvl_id id = id_of(nqn, nsid);

	return nvl_namespace_check_nsid(change, nqn) ? NULL : nvl_config_get(change, &id, "nsid");
}
