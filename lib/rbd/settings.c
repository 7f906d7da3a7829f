/* The parameters of Ceph disks and clusters, and the checks that refuse unsafe settings. */
#include "rbd/rbd.h"

#include "util/text.h"

#include <stdlib.h>
#include <strings.h>

const struct nvl_rbd_guard nvl_rbd_guards[] = {
	{ "rbd_cache", "false",
	  "a cache hides other gateways' writes, and dies with writes that it has acknowledged" },
	{ "rbd_persistent_cache_mode", "disabled",
	  "no other gateway could see the writes that this cache holds" },
	{ "rbd_blocklist_on_break_lock", "true",
	  "a gateway that has lost the image's lock could still write" },
	{ "rbd_disable_zero_copy_writes", "true", "Ceph could still read a buffer that is in use again" },
	{ "rados_osd_op_timeout", "0", "a write that has timed out can still land, after a newer one" },
	{ .name = NULL },
};

/* In an option's name, Ceph accepts spaces or a dash for an underscore, and ignores spaces at both ends. */
static bool is_option(const char *given, const char *name)
{
	for (given += strspn(given, " "); *name; name++) {
		size_t gap = *given == '-' ? 1 : strspn(given, " ");

		if (*given != *name && !(*name == '_' && gap))
			return false;
		given += gap ?: 1;
	}
	return !given[strspn(given, " ")];
}

static bool is_same_value(const char *given, const char *value)
{
	if (!strcmp(given, "0") && !strcmp(value, "false"))
		return true;
	if (!strcmp(given, "1") && !strcmp(value, "true"))
		return true;
	return !strcasecmp(given, value);
}

const struct nvl_rbd_guard *nvl_rbd_find_danger(const char *name, const char *value)
{
	for (const struct nvl_rbd_guard *guard = nvl_rbd_guards; guard->name; guard++)
		if (is_option(name, guard->name) && !is_same_value(value, guard->value))
			return guard;
	return NULL;
}

int nvl_rbd_check_access(struct nvl_rbd_access *access, struct nvl_error *err)
{
	char given[sizeof(access->config)], *rest = given;
	cpu_set_t cores;

	if (!strncmp(access->user_id, "client.", strlen("client.")))
		return nvl_fail(err, EINVAL, "user_id '%s' must not begin with 'client.'; give only the rest",
				access->user_id);

	int rc = *access->core_mask ? nvl_cpus_parse(access->core_mask, &cores, err) : 0;

	if (rc) {
		nvl_error_prefix(err, "core_mask: ");
		return -EINVAL;
	}
	NVL_TEXT_COPY(given, access->config);
	*access->config = '\0';
	for (const char *name, *value; nvl_map_take(&rest, &name, &value);) {
		const struct nvl_rbd_guard *guard = nvl_rbd_find_danger(name, value);

		if (guard)
			return nvl_fail(err, EINVAL, "%s must be %s, since %s; leave it out", guard->name,
					guard->value, guard->danger);
		if (!is_option(name, "key")) {
			nvl_map_add(access->config, sizeof(access->config), name, value);
			continue;
		}

		bool fits = NVL_TEXT_COPY(access->secret, value);

		if (!fits)
			return nvl_fail(err, EINVAL,
					"the key is too long; give what 'ceph auth get-key' prints");
	}
	return 0;
}

#define FIELD(kind, key, owner, field, ...)                                                                  \
	{                                                                                                    \
		.name = (key), .type = NVL_PARAM_##kind, .offset = offsetof(struct owner, field),            \
		.size = sizeof(((struct owner *)0)->field), __VA_ARGS__                                      \
	}
#define ACCESS(kind, key, owner, field, ...)                                                                 \
	FIELD(kind, key, owner, access.field, .flags = NVL_SAVE_IF_SET, __VA_ARGS__)
#define USER(owner)                                                                                          \
	ACCESS(TEXT, "user_id", owner, user_id, .cli = "--user",                                             \
	       .help = "The Ceph user, without client.; admin if left out")
#define IMAGE(field, ...) NVL_PARAM(TEXT, struct nvl_rbd_opts, field, __VA_ARGS__)

const struct nvl_param nvl_rbd_params[] = {
	NVL_BDEV_OPT(TEXT, name, .cli = "-b", .help = "Name of the new disk; CephN if left out"),
	IMAGE(pool_name, .flags = NVL_REQUIRED, .help = "The pool"),
	IMAGE(rbd_name, .flags = NVL_REQUIRED, .help = "The image, which must exist"),
	NVL_BDEV_OPT(UINT, block_size, .flags = NVL_REQUIRED | NVL_POWER_OF_2, .min = 512,
		     .max = NVL_BDEV_BLOCK_MAX, .help = "Block size in bytes; give every gateway the same"),
	IMAGE(cluster_name, .flags = NVL_SAVE_IF_SET, .cli = "-c",
	      .help = "A registered cluster, whose connection it shares; user_id and config then have no "
		      "effect"),
	USER(nvl_rbd_opts),
	ACCESS(MAP, "config", nvl_rbd_opts, config,
	       .help = "Ceph's options, in place of its configuration file"),
	NVL_BDEV_OPT(UUID, uuid, .flags = NVL_SAVE_IF_SET, .cli = "-u",
		     .help = "UUID; derived from the cluster and the image if left out"),
	FIELD(BOOL, "read_only", nvl_rbd_opts, disk.readonly, .flags = NVL_SAVE_IF_SET,
	      .cli = "-r --readonly", .help = "Never write to the image"),
	NVL_PARAMS_END,
};

const struct nvl_param nvl_rbd_cluster_params[] = {
	NVL_PARAM(TEXT, struct nvl_rbd_cluster_opts, name, .flags = NVL_REQUIRED,
		  .help = "A name for bdev_rbd_create to use"),
	USER(nvl_rbd_cluster_opts),
	ACCESS(MAP, "config_param", nvl_rbd_cluster_opts, config,
	       .help = "Ceph's options, on top of its configuration file"),
	ACCESS(TEXT, "config_file", nvl_rbd_cluster_opts, config_file,
	       .help = "Ceph's configuration file, if not the usual one"),
	ACCESS(TEXT, "key_file", nvl_rbd_cluster_opts, key_file,
	       .help = "The user's keyring, if not the usual one"),
	ACCESS(TEXT, "core_mask", nvl_rbd_cluster_opts, core_mask,
	       .help = "The CPUs for Ceph's threads; those that have no reactor if left out"),
	NVL_PARAMS_END,
};
