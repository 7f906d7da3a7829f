/* Subsystems, their hosts and their listeners. */
#include "nvmf/ctrlr.h"

#include "util/text.h"

#include <stdlib.h>

struct nvl_subsystem *nvl_subsystem_find(struct nvl_nvmf *nvmf, const char *nqn)
{
	uint32_t hash = nvl_text_hash(nqn);

	nvl_index_for_each(subsystem, &nvmf->subsystems_by_nqn, hash, struct nvl_subsystem, by_nqn)
		if (!strcmp(subsystem->opts.nqn, nqn))
			return subsystem;
	return NULL;
}

struct nvl_host *nvl_hosts_find(const struct nvl_hosts *hosts, const char *hostnqn)
{
	uint32_t hash = nvl_text_hash(hostnqn);

	nvl_index_for_each(host, &hosts->by_nqn, hash, struct nvl_host, by_nqn)
		if (!strcmp(host->nqn, hostnqn))
			return host;
	return NULL;
}

void nvl_hosts_remove(struct nvl_hosts *hosts, struct nvl_host *host)
{
	nvl_list_remove(&host->link);
	nvl_index_remove(&hosts->by_nqn, &host->by_nqn);
	hosts->count--;
	nvl_key_drop(host->keys.psk);
	nvl_key_drop(host->keys.dhchap_key);
	nvl_key_drop(host->keys.dhchap_ctrlr_key);
}

void nvl_hosts_free(struct nvl_hosts *hosts)
{
	nvl_list_for_each(host, &hosts->list, struct nvl_host, link) {
		nvl_hosts_remove(hosts, host);
		free(host);
	}
}

struct nvl_host *nvl_subsystem_find_host(struct nvl_subsystem *subsystem, const char *hostnqn)
{
	return nvl_hosts_find(&subsystem->hosts, hostnqn);
}

bool nvl_subsystem_allows(struct nvl_subsystem *subsystem, const char *hostnqn)
{
	return subsystem->opts.allow_any_host || nvl_subsystem_find_host(subsystem, hostnqn);
}

struct nvl_listener *nvl_subsystem_find_listener(struct nvl_subsystem *subsystem, uint32_t port_id)
{
	nvl_list_for_each(listener, &subsystem->listeners, struct nvl_listener, link)
		if (listener->port.id == port_id)
			return listener;
	return NULL;
}

static void begin_change(struct nvl_subsystem *subsystem)
{
	pthread_mutex_lock(&subsystem->nvmf->lock);
}

/* Only a subsystem with a listener is in the discovery log. `hostnqn` is the one host concerned, or NULL. */
static void end_change(struct nvl_subsystem *subsystem, bool in_discovery_log, const char *hostnqn)
{
	if (in_discovery_log)
		nvl_discovery_changed(subsystem->nvmf, hostnqn);
	pthread_mutex_unlock(&subsystem->nvmf->lock);
}

static int check_label(const char *parameter, const char *text, struct nvl_error *err)
{
	for (const char *at = text; *at; at++)
		if (*at < ' ' || *at > '~')
			return nvl_fail(err, EINVAL, "%s '%s' may hold only printable ASCII characters",
					parameter, text);
	return 0;
}

static int check_nqn(const struct nvl_subsystem_opts *opts, const char *parameter, const char *nqn,
		     struct nvl_error *err)
{
	if (opts->free_form_nqns && *nqn && strlen(nqn) <= NVL_NQN_MAX && nvl_text_is_printable(nqn))
		return 0;
	return nvl_nqn_check(parameter, nqn, err);
}

static int check_opts(struct nvl_nvmf *nvmf, const struct nvl_subsystem_opts *opts, struct nvl_error *err)
{
	if (check_nqn(opts, "nqn", opts->nqn, err) ||
	    check_label("serial_number", opts->serial_number, err) ||
	    check_label("model_number", opts->model_number, err))
		return -EINVAL;
	if (!opts->min_cntlid || opts->min_cntlid > opts->max_cntlid || opts->max_cntlid > NVL_CNTLID_MAX)
		return nvl_fail(err, EINVAL,
				"Invalid cntlid range [%u-%u]: min_cntlid to max_cntlid must lie in 1 to %u",
				opts->min_cntlid, opts->max_cntlid, NVL_CNTLID_MAX);
	if (nvl_subsystem_find(nvmf, opts->nqn))
		return nvl_fail(err, EEXIST, "Unable to create subsystem %s: it already exists", opts->nqn);
	return 0;
}

int nvl_subsystem_create(struct nvl_nvmf *nvmf, const struct nvl_subsystem_opts *opts, struct nvl_error *err)
{
	int rc = check_opts(nvmf, opts, err);

	if (rc)
		return rc;

	struct nvl_subsystem *subsystem = nvl_alloc_lines(sizeof(*subsystem));
	struct nvl_ns **namespaces = nvl_alloc_lines((opts->max_namespaces + 1) * sizeof(struct nvl_ns *));
	uint32_t ana_groups = opts->ana_reporting ? NVL_MIN(opts->max_namespaces, NVL_ANA_GROUPS_MAX) : 0;
	struct nvl_ana_census *census = calloc(ana_groups + 1, sizeof(*census));

	if (!subsystem || !namespaces || !census) {
		free(census);
		free(subsystem);
		free(namespaces);
		return nvl_fail_no_memory(err);
	}
	subsystem->nvmf = nvmf;
	subsystem->opts = *opts;
	subsystem->namespaces = namespaces;
	subsystem->is_discovery = !nvmf->discovery;
	subsystem->ana_groups = ana_groups;
	subsystem->census = census;
	subsystem->last_cntlid = opts->min_cntlid - 1;
	nvl_list_init(&subsystem->draining);
	nvl_list_init(&subsystem->hosts.list);
	nvl_list_init(&subsystem->leaving);
	nvl_list_init(&subsystem->listeners);
	nvl_list_init(&subsystem->ctrlrs);
	nvl_list_init(&subsystem->orphans);
	nvl_list_init(&subsystem->host_stats);
	begin_change(subsystem);
	if (subsystem->is_discovery)
		nvmf->discovery = subsystem;
	nvl_list_append(&nvmf->subsystems, &subsystem->link);
	nvl_index_add(&nvmf->subsystems_by_nqn, &subsystem->by_nqn, nvl_text_hash(opts->nqn));
	nvmf->subsystem_count++;
	end_change(subsystem, false, NULL);
	return 0;
}

static void disconnect(struct nvl_subsystem *subsystem, const char *hostnqn, uint32_t port_id)
{
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		if (!hostnqn || !strcmp(ctrlr->hostnqn, hostnqn))
			nvl_ctrlr_disconnect(ctrlr, port_id);
}

void nvl_subsystem_disconnect(struct nvl_subsystem *subsystem, const char *hostnqn, uint32_t port_id)
{
	begin_change(subsystem);
	disconnect(subsystem, hostnqn, port_id);
	end_change(subsystem, false, NULL);
}

bool nvl_subsystem_is_closing(struct nvl_subsystem *subsystem, const char *hostnqn)
{
	bool found = false;

	pthread_mutex_lock(&subsystem->nvmf->lock);
	nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link)
		found |= ctrlr->ended && (!hostnqn || !strcmp(ctrlr->hostnqn, hostnqn));
	pthread_mutex_unlock(&subsystem->nvmf->lock);
	return found;
}

void nvl_subsystem_hide(struct nvl_subsystem *subsystem)
{
	begin_change(subsystem);
	nvl_list_remove(&subsystem->link);
	nvl_index_remove(&subsystem->nvmf->subsystems_by_nqn, &subsystem->by_nqn);
	subsystem->nvmf->subsystem_count--;
	disconnect(subsystem, NULL, 0);
	end_change(subsystem, subsystem->listener_count, NULL);
}

void nvl_subsystem_free(struct nvl_subsystem *subsystem)
{
	nvl_stats_forget_hosts(subsystem);
	nvl_list_drain(host, &subsystem->leaving, struct nvl_host, link)
		free(host);
	nvl_hosts_free(&subsystem->hosts);
	nvl_list_drain(listener, &subsystem->listeners, struct nvl_listener, link)
		free(listener);
	free(subsystem->census);
	free(subsystem->namespaces);
	free(subsystem);
}

int nvl_hosts_begin_adding(struct nvl_subsystem *subsystem, struct nvl_hosts *hosts, const char *hostnqn,
			   struct nvl_error *err)
{
	const char *part = hosts == &subsystem->hosts ? "" : "that namespace of ";

	if (check_nqn(&subsystem->opts, "host", hostnqn, err))
		return -EINVAL;
	if (nvl_hosts_find(hosts, hostnqn))
		return nvl_fail(err, EEXIST, "host '%s' already exists in %s%s", hostnqn, part,
				subsystem->opts.nqn);
	if (hosts->count == NVL_HOSTS_MAX)
		return nvl_fail(err, ENOSPC, "%s%s has %u hosts, the most there can be", part,
				subsystem->opts.nqn, NVL_HOSTS_MAX);

	struct nvl_host *host = calloc(1, sizeof(*host));

	if (!host)
		return nvl_fail_no_memory(err);
	NVL_TEXT_COPY(host->nqn, hostnqn);
	begin_change(subsystem);
	nvl_list_append(&hosts->list, &host->link);
	nvl_index_add(&hosts->by_nqn, &host->by_nqn, nvl_text_hash(hostnqn));
	hosts->count++;
	return 0;
}

int nvl_subsystem_add_host_with_keys(struct nvl_subsystem *subsystem, const char *hostnqn,
				     const struct nvl_host_keys *keys, struct nvl_error *err)
{
	int rc = nvl_hosts_begin_adding(subsystem, &subsystem->hosts, hostnqn, err);

	if (rc)
		return rc;
	nvl_subsystem_find_host(subsystem, hostnqn)->keys =
		(struct nvl_host_keys){ nvl_key_hold(keys->psk), nvl_key_hold(keys->dhchap_key),
					nvl_key_hold(keys->dhchap_ctrlr_key) };
	if (keys->psk) /* what allow_any_host let in under this name has no TLS */
		disconnect(subsystem, hostnqn, 0);
	end_change(subsystem, subsystem->listener_count, hostnqn);
	return 0;
}

int nvl_subsystem_add_host(struct nvl_subsystem *subsystem, const char *hostnqn, struct nvl_error *err)
{
	return nvl_subsystem_add_host_with_keys(subsystem, hostnqn, &(struct nvl_host_keys){ 0 }, err);
}

void nvl_subsystem_set_keys(struct nvl_subsystem *subsystem, struct nvl_host *host,
			    const struct nvl_host_keys *keys)
{
	struct nvl_host_keys old = host->keys;

	begin_change(subsystem);
	host->keys.dhchap_key = nvl_key_hold(keys->dhchap_key);
	host->keys.dhchap_ctrlr_key = nvl_key_hold(keys->dhchap_ctrlr_key);
	end_change(subsystem, false, NULL);
	nvl_key_drop(old.dhchap_key);
	nvl_key_drop(old.dhchap_ctrlr_key);
}

void nvl_subsystem_remove_host(struct nvl_subsystem *subsystem, struct nvl_host *host)
{
	begin_change(subsystem);
	nvl_hosts_remove(&subsystem->hosts, host);
	disconnect(subsystem, host->nqn, 0);
	end_change(subsystem, subsystem->listener_count, host->nqn);
	free(host);
}

void nvl_subsystem_allow_any_host(struct nvl_subsystem *subsystem, bool allow)
{
	bool changed = allow != subsystem->opts.allow_any_host;

	begin_change(subsystem);
	subsystem->opts.allow_any_host = allow;
	end_change(subsystem, changed && subsystem->listener_count, NULL);
}

int nvl_subsystem_add_listener(struct nvl_subsystem *subsystem, const struct nvl_port *port,
			       enum nvl_ana_state ana_state, struct nvl_error *err)
{
	if (nvl_subsystem_find_listener(subsystem, port->id))
		return nvl_fail(err, EEXIST, "a listener of %s on traddr %s, trsvcid %s already exists",
				subsystem->opts.nqn, port->address.traddr, port->address.trsvcid);
	if (subsystem->listener_count == NVL_LISTENERS_MAX)
		return nvl_fail(err, ENOSPC, "%s has %u listeners, the most there can be",
				subsystem->opts.nqn, NVL_LISTENERS_MAX);

	struct nvl_listener *listener = malloc(sizeof(*listener) + subsystem->ana_groups);

	if (!listener)
		return nvl_fail_no_memory(err);
	listener->port = *port;
	memset(listener->ana_states, ana_state, subsystem->ana_groups);
	begin_change(subsystem);
	nvl_list_append(&subsystem->listeners, &listener->link);
	subsystem->listener_count++;
	end_change(subsystem, true, NULL);
	return 0;
}

void nvl_subsystem_remove_listener(struct nvl_subsystem *subsystem, struct nvl_listener *listener)
{
	begin_change(subsystem);
	nvl_list_remove(&listener->link);
	subsystem->listener_count--;
	disconnect(subsystem, NULL, listener->port.id);
	end_change(subsystem, true, NULL);
	free(listener);
}
