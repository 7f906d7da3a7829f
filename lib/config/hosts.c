/* The hosts that a subsystem lists. */
#include "config/kinds.h"

#include "config/record.h"
#include "util/text.h"

#define UNUSABLE_KEY "nvlane-unusable"

const struct nvl_param nvl_host_params[] = {
	NVL_HOST_KEY_PARAMS,
	NVL_PARAM(TEXT, struct nvl_host_params, psk, .flags = NVL_SAVE_IF_SET,
		  .help = "Name of the host's TLS key"),
	NVL_HOST_DHCHAP_PARAMS,
	NVL_PARAMS_END,
};

static struct nvl_id key_of(const void *params)
{
	const struct nvl_host_params *host = params;

	return nvl_id_of(NVL_HOST, "%s\t%s", host->nqn, host->host);
}

static void needs(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_host_params *params = object->params;

	nvl_link_key(change, object, "psk", params->psk);
	nvl_link_key(change, object, "dhchap_key", params->dhchap_key);
	nvl_link_key(change, object, "dhchap_ctrlr_key", params->dhchap_ctrlr_key);
}

static void check(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_host_params *params = object->params;

	nvl_check_dhchap_names(change, params->dhchap_key, params->dhchap_ctrlr_key);
	nvl_check_host_nqn(change, object, params->host);
}

static int look_up_keys(const struct nvl_object *object, struct nvl_host_keys *keys, struct nvl_error *err)
{
	const struct nvl_keyring *ring = &object->config->target->keyring;
	const struct nvl_host_params *params = object->params;

	return nvl_keyring_look_up(ring, "psk", params->psk, NVL_KEY_TLS, &keys->psk, err)
		       ?: nvl_keyring_look_up_dhchap(ring, params->dhchap_key, params->dhchap_ctrlr_key,
						     &keys->dhchap_key, &keys->dhchap_ctrlr_key, err);
}

static int create(struct nvl_change *change, struct nvl_object *object)
{
	const struct nvl_host_params *params = object->params;
	struct nvl_host_keys keys;

	return look_up_keys(object, &keys, change->err)
		       ?: nvl_subsystem_add_host(nvl_live_subsystem_of(object), params->host, &keys,
						 change->err);
}

static int update(struct nvl_object *object, NVL_UNUSED const struct nvl_object *old, struct nvl_error *err)
{
	const struct nvl_host_params *params = object->params;
	struct nvl_subsystem *subsystem = nvl_live_subsystem_of(object);
	struct nvl_host_keys keys;
	int rc = look_up_keys(object, &keys, err);

	if (!rc)
		nvl_subsystem_set_keys(subsystem, nvl_subsystem_find_host(subsystem, params->host), &keys);
	return rc;
}

static int remove_host(struct nvl_object *object, struct nvl_error *err)
{
	return nvl_target_remove_host(object->config->target, nvl_live_subsystem_of(object),
				      ((const struct nvl_host_params *)object->params)->host, 0, err);
}

const struct nvl_kind nvl_host_kind = {
	.family = NVL_HOST,
	.method = "nvmf_subsystem_add_host",
	.params = nvl_host_params,
	.size = sizeof(struct nvl_host_params),
	.mutable = NVL_CHOICES("psk", "dhchap_key", "dhchap_ctrlr_key"),
	.drains_apart = true,
	.grants_access = true,
	.key = key_of,
	.needs = needs,
	.check = check,
	.create = create,
	.update = update,
	.remove = remove_host,
};

void nvl_host_shut_out(struct nvl_config *config, const struct nvl_host_params *params, bool needs_tls)
{
	struct nvl_key_params key = { UNUSABLE_KEY, "/dev/null" };
	struct nvl_id key_id = nvl_key_kind.key(&key), id = key_of(params);
	struct nvl_host_params shut = { .dhchap_key = UNUSABLE_KEY };
	struct nvl_error err;
	struct nvl_change change = { .config = config, .err = &err, .patience = NVL_AWAIT };

	if (!nvl_config_has_parents(&change, &id) ||
	    (!nvl_config_find(config, &key_id) && nvl_config_add(&change, &nvl_key_kind, &key)))
		return;

	struct nvl_object *listed = nvl_config_find(config, &id);

	if (listed && listed->state != NVL_OBJECT_DRAINING)
		shut = *(const struct nvl_host_params *)listed->params;
	NVL_TEXT_COPY(shut.nqn, params->nqn);
	NVL_TEXT_COPY(shut.host, params->host);
	NVL_TEXT_COPY(shut.dhchap_key, UNUSABLE_KEY);
	*shut.dhchap_ctrlr_key = '\0';
	if (needs_tls)
		NVL_TEXT_COPY(shut.psk, UNUSABLE_KEY);
	if (listed && listed->state != NVL_OBJECT_DRAINING)
		nvl_config_update(&change, listed, &shut);
	else
		nvl_config_add(&change, &nvl_host_kind, &shut);
}
