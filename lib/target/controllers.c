/* Attaching and detaching controllers, and keeping a bdev for each of their namespaces. */
#include "target/target.h"

#include "nvme/handover.h"
#include "target/drive_search.h"
#include "target/heritage.h"
#include "util/log.h"
#include "util/text.h"

struct nvl_controller *nvl_target_find_controller(struct nvl_target *target, const char *name,
						  struct nvl_error *err)
{
	nvl_list_for_each(controller, &target->controllers, struct nvl_controller, link)
		if (!strcmp(controller->opts.name, name))
			return controller;
	nvl_error_set(err, ENODEV,
		      "No such device: there is no controller '%s'; bdev_nvme_get_controllers lists them",
		      name);
	return NULL;
}

static int make_bdev(struct nvl_target *target, struct nvl_controller *controller, struct nvl_nvme_ns *ns,
		     struct nvl_error *err)
{
	struct nvl_bdev *bdev;
	int rc = nvl_controller_create_bdev(controller, ns, &bdev, err);

	if (!rc)
		rc = nvl_target_adopt_bdev(target, bdev, err);
	if (!rc)
		ns->user = bdev;
	return rc;
}

/* A bdev that is in use stays, and works again if its namespace returns. */
static void follow_namespaces(struct nvl_target *target, struct nvl_controller *controller)
{
	struct nvl_nvme_identity *id = &controller->ctrlr->id;
	struct nvl_error err;

	for (struct nvl_nvme_ns *ns = id->ns; ns < id->ns + id->ns_count; ns++)
		if (ns->gone && (!ns->user || !nvl_target_delete_bdev(target, ns->user, NULL)))
			nvl_nvme_forget_namespace(ns);
	for (struct nvl_nvme_ns *ns = id->ns; ns < id->ns + id->ns_count; ns++) {
		if (!ns->gone && ns->user && nvl_controller_is_remote(&controller->opts))
			nvl_bdev_report_rescan(ns->user);
		if (!ns->gone && ns->user)
			nvl_target_resize_bdev(target, ns->user, ns->blocks);
		else if (!ns->gone && make_bdev(target, controller, ns, &err))
			nvl_warn_limited("namespace %u of '%s' gets no bdev: %s; once that is free, call "
					 "bdev_nvme_reset_controller",
					 ns->nsid, controller->opts.name, err.message);
	}
}

bool nvl_target_follow_controller(struct nvl_controller *controller)
{
	struct nvl_target *target = nvl_container_of(controller->env, struct nvl_target, controller_env);

	if (!nvl_target_try_begin(target))
		return false;

	bool is_held = controller->holds;

	if (!is_held && nvl_list_linked(&controller->link)) { /* or else it is being detached */
		follow_namespaces(target, controller);
		if (target->watcher)
			target->watcher->namespaces_changed(target, controller);
	}
	nvl_target_end(target);
	return !is_held;
}

int nvl_target_reset_controller(struct nvl_target *target, struct nvl_controller *controller,
				const char *address, struct nvl_error *err)
{
	struct nvl_error reason;
	int rc = nvl_yielding(target, nvl_nvme_reset(controller->ctrlr, address, &reason));

	if (rc == -ESTALE)
		return nvl_fail(err, ESTALE,
				"%s; to use it, remove the namespaces of '%s', detach that, and attach anew",
				reason.message, controller->opts.name);
	if (rc)
		return nvl_fail(err, -rc, "%s", reason.message);
	memmove(controller->opts.at.traddr, address, strlen(address) + 1);
	return 0;
}

static void hold_keys(const struct nvl_dhchap_keys *keys)
{
	nvl_key_hold(keys->host);
	nvl_key_hold(keys->ctrlr);
}

static void drop_keys(const struct nvl_dhchap_keys *keys)
{
	nvl_key_drop(keys->host);
	nvl_key_drop(keys->ctrlr);
}

int nvl_target_set_controller_keys(struct nvl_target *target, struct nvl_controller *controller,
				   const char *key, const char *ctrlr_key, struct nvl_error *err)
{
	struct nvl_dhchap_keys keys;
	int rc = nvl_keyring_look_up_dhchap(&target->keyring, key, ctrlr_key, &keys.host, &keys.ctrlr, err);

	if (!rc)
		rc = nvl_unlocked(target, nvl_nvme_set_keys(controller->ctrlr, &keys, err));
	if (rc)
		return rc;
	hold_keys(&keys);
	drop_keys(&controller->opts.at.dhchap);
	controller->opts.at.dhchap = keys;
	NVL_TEXT_COPY(controller->opts.dhchap_key, key);
	NVL_TEXT_COPY(controller->opts.dhchap_ctrlr_key, ctrlr_key);
	return 0;
}

/* Drives that share an IOMMU group or a container are taken and released one at a time. */
static pthread_mutex_t pcie_lock = PTHREAD_MUTEX_INITIALIZER;

static int attach(const struct nvl_controller_opts *opts, const struct nvl_controller_env *env,
		  struct nvl_controller **out, struct nvl_error *err)
{
	if (nvl_controller_is_remote(opts))
		return nvl_controller_attach(opts, env, out, err);
	pthread_mutex_lock(&pcie_lock);
	nvl_heritage_close_drives();

	int rc = *opts->identity ? nvl_drive_attach_known(opts, env, out, err)
				 : nvl_controller_attach(opts, env, out, err);

	pthread_mutex_unlock(&pcie_lock);
	return rc;
}

static void detach(struct nvl_controller *controller)
{
	bool is_pcie = !nvl_controller_is_remote(&controller->opts);
	struct nvl_error err;
	/* Shutting a remote controller down need not flush it. A failure does not stop the detach, which is
	 * how an admin gets rid of a controller that is dead. */
	int rc = nvl_nvme_flush_finally(controller->ctrlr, &err);

	if (rc)
		nvl_log(NVL_LOG_ERROR, "%s", err.message);
	if (is_pcie)
		pthread_mutex_lock(&pcie_lock);
	nvl_controller_detach(controller);
	if (is_pcie)
		pthread_mutex_unlock(&pcie_lock);
}

/* The keys are held first, since their objects can be removed while a path connects. */
static int open_with_keys(struct nvl_target *target, const struct nvl_controller_opts *opts,
			  struct nvl_controller **out, struct nvl_error *err)
{
	struct nvl_controller_opts with_keys = *opts;
	struct nvl_dhchap_keys *keys = &with_keys.at.dhchap;
	int rc = nvl_keyring_look_up(&target->keyring, "psk", opts->psk, NVL_KEY_TLS, &with_keys.at.tls_key,
				     err);

	if (!rc)
		rc = nvl_keyring_look_up_dhchap(&target->keyring, opts->dhchap_key, opts->dhchap_ctrlr_key,
						&keys->host, &keys->ctrlr, err);
	if (rc)
		return rc;
	hold_keys(keys);
	nvl_key_hold(with_keys.at.tls_key);
	rc = nvl_yielding(target, attach(&with_keys, &target->controller_env, out, err));
	nvl_key_drop(with_keys.at.tls_key);
	if (rc)
		drop_keys(keys);
	else
		nvl_nvme_restore((*out)->ctrlr, nvl_heritage_path(target, opts));
	return rc;
}

int nvl_target_open_path(struct nvl_target *target, const struct nvl_controller_opts *opts,
			 struct nvl_controller **out, struct nvl_error *err)
{
	int rc = open_with_keys(target, opts, out, err);

	if (!rc)
		nvl_yielding(target, (nvl_nvme_survey_path((*out)->ctrlr), 0));
	return rc;
}

int nvl_target_join_path(struct nvl_target *target, struct nvl_controller *controller,
			 struct nvl_controller *path, bool is_failover, struct nvl_error *err)
{
	if (pthread_mutex_trylock(&controller->ctrlr->monitor.lock))
		return nvl_fail(err, EAGAIN, "controller '%s' is busy with reconnecting; try again",
				controller->opts.name);

	int rc = nvl_controller_add_path(controller, path, is_failover, err);

	if (!rc) {
		nvl_nvme_restore(
			controller->ctrlr,
			nvl_saved(nvl_heritage_controller(target, controller->opts.name), "past_paths"));
		nvl_notice("attached %s as another path of %s", path->ctrlr->address, controller->opts.name);
		if (!controller->holds)
			follow_namespaces(target, controller);
	}
	pthread_mutex_unlock(&controller->ctrlr->monitor.lock);
	return rc;
}

void nvl_target_close_path(struct nvl_target *target, struct nvl_controller *path)
{
	struct nvl_dhchap_keys keys = path->opts.at.dhchap;

	nvl_yielding(target, (nvl_controller_detach(path), 0));
	drop_keys(&keys);
}

void nvl_target_remove_path(struct nvl_target *target, struct nvl_controller *controller,
			    struct nvl_controller *path)
{
	nvl_yielding(target, (nvl_nvme_retire_path(path->ctrlr), 0));
	nvl_controller_remove_path(controller, path);
	nvl_notice("detached the path %s of %s", path->ctrlr->address, controller->opts.name);
	nvl_target_close_path(target, path);
}

int nvl_target_attach_controller(struct nvl_target *target, const struct nvl_controller_opts *opts,
				 struct nvl_controller **out, struct nvl_error *err)
{
	struct nvl_controller *controller;
	int rc = open_with_keys(target, opts, &controller, err);

	if (rc)
		return rc;
	*out = controller;

	struct nvl_nvme_identity *id = &controller->ctrlr->id;
	unsigned count = id->ns_count;

	nvl_list_append(&target->controllers, &controller->link);
	for (unsigned i = 0; !rc && i < count; i++)
		rc = make_bdev(target, controller, &id->ns[i], err);
	if (!rc)
		rc = nvl_controller_start(controller, err);
	if (rc) {
		nvl_target_detach_controller(target, controller, NULL);
		return rc;
	}
	nvl_notice("attached %s as %s: %s, serial %s, %u namespaces", controller->ctrlr->address, opts->name,
		   id->model, id->serial, count);
	return 0;
}

int nvl_target_detach_controller(struct nvl_target *target, struct nvl_controller *controller,
				 struct nvl_error *err)
{
	struct nvl_nvme_identity *id = &controller->ctrlr->id;

	for (const struct nvl_nvme_ns *ns = id->ns; ns < id->ns + id->ns_count; ns++) {
		int rc = ns->user ? nvl_target_check_deletable(ns->user, err) : 0;

		if (rc)
			return rc;
	}
	nvl_list_remove(&controller->link);
	for (const struct nvl_nvme_ns *ns = id->ns; ns < id->ns + id->ns_count; ns++)
		if (ns->user)
			nvl_target_delete_bdev(target, ns->user, NULL);

	struct nvl_controller *paths[NVL_HEAD_PATHS_MAX];
	struct nvl_dhchap_keys keys[NVL_HEAD_PATHS_MAX];
	unsigned count = nvl_controller_paths(controller, paths);

	for (unsigned i = 0; i < count; i++)
		keys[i] = paths[i]->opts.at.dhchap;
	nvl_yielding(target, (detach(controller), 0));
	for (unsigned i = 0; i < count; i++)
		drop_keys(&keys[i]);
	return 0;
}
