/* The running configuration, as the calls that would make it again. */
#include "rpc/method.h"

#include "bdev/qos.h"

#include <stdio.h>

static const struct section {
	const char *name;
	const char *depends_on[4];
	void (*save)(struct nvl_rpc *rpc, struct json_object *section);
} sections[] = {
	{ .name = "keyring", .save = nvl_save_keyring },
	{ .name = "iobuf" },
	{ .name = "sock", .save = nvl_save_sockets },
	{ .name = "accel" },
	{ .name = "bdev", .depends_on = { "keyring", "sock" }, .save = nvl_save_bdevs },
	{ .name = "scheduler" },
	{ .name = "nvmf", .depends_on = { "bdev", "keyring", "sock" }, .save = nvl_save_nvmf },
};

/* Returns the new call's parameters. */
struct json_object *nvl_config_add(struct json_object *section, const char *method)
{
	struct json_object *entry = nvl_put_object(section, NULL);

	nvl_put_text(entry, "method", method);
	return nvl_put_object(entry, "params");
}

static void save_settings(struct nvl_rpc *rpc, const char *name, struct json_object *section)
{
	json_object_object_foreach(rpc->settings, method, params) {
		struct json_object *entry, *copy = NULL;

		if (strcmp(nvl_method_find(method)->saved_in, name) != 0 ||
		    json_object_deep_copy(params, &copy, NULL))
			continue;
		entry = nvl_put_object(section, NULL);
		nvl_put_text(entry, "method", method);
		nvl_put(entry, "params", copy);
	}
}

static struct json_object *save_section(struct nvl_rpc *rpc, const struct section *section,
					struct json_object *calls)
{
	save_settings(rpc, section->name, calls);
	if (section->save)
		section->save(rpc, calls);
	return calls;
}

struct json_object *nvl_config_section(struct nvl_rpc *rpc, const char *name)
{
	for (const struct section *section = sections; section < sections + NVL_COUNT(sections); section++)
		if (!strcmp(section->name, name))
			return save_section(rpc, section, json_object_new_array());
	return NULL;
}

struct json_object *nvl_config_all_calls(struct nvl_rpc *rpc)
{
	struct json_object *calls = json_object_new_array();

	for (const struct section *section = sections; section < sections + NVL_COUNT(sections); section++)
		save_section(rpc, section, calls);
	return calls;
}

struct json_object *nvl_config_section_names(void)
{
	struct json_object *names = json_object_new_array();

	for (const struct section *section = sections; section < sections + NVL_COUNT(sections); section++) {
		struct json_object *row = nvl_put_object(names, NULL);

		nvl_put_text(row, "subsystem", section->name);

		struct json_object *needs = nvl_put_array(row, "depends_on");

		for (const char *const *need = section->depends_on; *need; need++)
			nvl_put_text(needs, NULL, *need);
	}
	return names;
}

/* Only what was changed, so that a saved configuration follows the defaults of the release that loads it. */
void nvl_save_sockets(struct nvl_rpc *rpc, struct json_object *section)
{
	const struct nvl_sock_config *config = &rpc->target->settings.sockets;

	for (unsigned kind = 0; kind < NVL_SOCK_KINDS; kind++)
		if (config->changed[kind])
			nvl_params_encode(nvl_config_add(section, "sock_impl_set_options"), nvl_sock_params,
					  &config->opts[kind]);
}

void nvl_save_bdevs(struct nvl_rpc *rpc, struct json_object *section)
{
	nvl_list_for_each(drive, &rpc->target->drives, struct nvl_drive, link)
		nvl_params_encode(nvl_config_add(section, "bdev_nvme_attach_controller"), nvl_drive_params,
				  &drive->opts);
	nvl_list_for_each(cluster, &rpc->target->ceph_clusters, struct nvl_rbd_cluster, link)
		nvl_params_encode(nvl_config_add(section, "bdev_rbd_register_cluster"),
				  nvl_rbd_cluster_params, &cluster->opts);
	nvl_list_for_each(bdev, &rpc->target->bdevs, struct nvl_bdev, link) {
		char method[64];

		snprintf(method, sizeof(method), "bdev_%s_create", bdev->driver->name);
		if (bdev->driver->params)
			nvl_params_encode(nvl_config_add(section, method), bdev->driver->params,
					  bdev->opts.whole ? bdev->opts.whole : &bdev->opts);
		if (nvl_qos_is_set(bdev))
			nvl_put_text(nvl_params_encode(nvl_config_add(section, "bdev_set_qos_limit"),
						       nvl_qos_params, bdev->limits),
				     "name", bdev->opts.name);
	}
}

static struct json_object *add_for(struct json_object *section, const char *method,
				   const struct nvl_subsystem *subsystem)
{
	struct json_object *params = nvl_config_add(section, method);

	nvl_put_text(params, "nqn", subsystem->opts.nqn);
	return params;
}

static void save_namespace(const struct nvl_subsystem *subsystem, struct nvl_ns *ns,
			   struct json_object *section)
{
	nvl_params_encode(nvl_put_object(add_for(section, "nvmf_subsystem_add_ns", subsystem), "namespace"),
			  nvl_ns_params, &ns->opts);
	nvl_list_for_each(host, &ns->hosts.list, struct nvl_host, link) {
		struct json_object *params = add_for(section, "nvmf_ns_add_host", subsystem);

		nvl_put_uint(params, "nsid", ns->opts.nsid);
		nvl_put_text(params, "host", host->nqn);
	}
}

static void save_subsystem(struct nvl_subsystem *subsystem, struct json_object *section)
{
	if (!subsystem->is_discovery)
		nvl_params_encode(nvl_config_add(section, "nvmf_create_subsystem"), nvl_subsystem_params,
				  &subsystem->opts);
	else if (!subsystem->opts.allow_any_host)
		nvl_put_bool(add_for(section, "nvmf_subsystem_allow_any_host", subsystem), "allow_any_host",
			     false);
	nvl_list_for_each(host, &subsystem->hosts.list, struct nvl_host, link) {
		struct json_object *params = add_for(section, "nvmf_subsystem_add_host", subsystem);

		nvl_put_text(params, "host", host->nqn);
		nvl_put_host_keys(params, &host->keys);
	}
	for (uint32_t nsid = 1; nsid <= subsystem->opts.max_namespaces; nsid++)
		if (nvl_ns_find(subsystem, nsid))
			save_namespace(subsystem, nvl_ns_find(subsystem, nsid), section);
}

/* The listener is added with the state of its last group, which is the least likely to be in use. */
static void save_ana_states(const struct nvl_subsystem *subsystem, const struct nvl_listener *listener,
			    struct json_object *adding, struct json_object *section)
{
	uint8_t usual = listener->ana_states[subsystem->ana_groups - 1];

	if (usual != NVL_ANA_OPTIMIZED)
		nvl_put_text(adding, "ana_state", nvl_ana_state_names[usual]);
	for (uint32_t i = 0; i < subsystem->ana_groups; i++) {
		if (listener->ana_states[i] == usual)
			continue;

		struct json_object *params =
			add_for(section, "nvmf_subsystem_listener_set_ana_state", subsystem);

		nvl_put_address(nvl_put_object(params, "listen_address"), &listener->port,
				&listener->port.address);
		nvl_put_text(params, "ana_state", nvl_ana_state_names[listener->ana_states[i]]);
		nvl_put_uint(params, "anagrpid", i + 1);
	}
}

static void save_listeners(struct nvl_target *target, struct nvl_subsystem *subsystem,
			   struct json_object *section)
{
	nvl_list_for_each(listener, &subsystem->listeners, struct nvl_listener, link) {
		struct json_object *params = add_for(section, "nvmf_subsystem_add_listener", subsystem);
		enum nvl_sock_kind kind = nvl_target_port_sock_kind(target, listener->port.id);

		nvl_put_address(nvl_put_object(params, "listen_address"), &listener->port,
				&listener->port.address);
		if (listener->port.is_secure)
			nvl_put_bool(params, "secure_channel", true);
		if (kind != NVL_SOCK_KINDS)
			nvl_put_text(params, "sock_impl", nvl_sock_kind_names[kind]);
		if (subsystem->ana_groups)
			save_ana_states(subsystem, listener, params, section);
	}
}

/* Listeners come last, so that no host finds a subsystem without its namespaces. */
void nvl_save_nvmf(struct nvl_rpc *rpc, struct json_object *section)
{
	struct nvl_target *target = rpc->target;

	if (!target->started)
		return;
	nvl_for_each_transport(transport, target)
		nvl_params_encode(nvl_config_add(section, "nvmf_create_transport"), transport->params,
				  &transport->config);
	nvl_list_for_each(subsystem, &target->nvmf->subsystems, struct nvl_subsystem, link)
		save_subsystem(subsystem, section);
	nvl_list_for_each(referral, &target->nvmf->referrals, struct nvl_referral, link)
		nvl_put_referral(nvl_config_add(section, "nvmf_discovery_add_referral"), referral);
	nvl_list_for_each(subsystem, &target->nvmf->subsystems, struct nvl_subsystem, link)
		save_listeners(target, subsystem, section);
}
