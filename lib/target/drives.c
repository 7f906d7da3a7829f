/* Attaching and detaching controllers, and keeping a bdev for each of their namespaces. */
#include "target/target.h"

#include "util/log.h"
#include "util/text.h"

struct nvl_drive *nvl_target_find_drive(struct nvl_target *target, const char *name, struct nvl_error *err)
{
	nvl_list_for_each(drive, &target->drives, struct nvl_drive, link)
		if (!strcmp(drive->opts.name, name))
			return drive;
	nvl_error_set(err, ENODEV,
		      "No such device: there is no controller '%s'; bdev_nvme_get_controllers lists them",
		      name);
	return NULL;
}

static int make_bdev(struct nvl_target *target, struct nvl_drive *drive, struct nvl_nvme_ns *ns,
		     struct nvl_error *err)
{
	struct nvl_bdev *bdev;
	int rc = nvl_drive_create_bdev(drive, ns, &bdev, err);

	if (!rc)
		rc = nvl_target_adopt_bdev(target, bdev, err);
	if (!rc)
		ns->user = bdev;
	return rc;
}

/* A bdev that is in use stays, and works again if its namespace returns. */
static void follow_namespaces(struct nvl_target *target, struct nvl_drive *drive)
{
	struct nvl_nvme_identity *id = &drive->ctrlr->id;
	struct nvl_error err;

	for (struct nvl_nvme_ns *ns = id->ns; ns < id->ns + id->ns_count; ns++)
		if (ns->gone && (!ns->user || !nvl_target_delete_bdev(target, ns->user, NULL)))
			*ns = (struct nvl_nvme_ns){ .gone = true };
	for (struct nvl_nvme_ns *ns = id->ns; ns < id->ns + id->ns_count; ns++) {
		if (ns->user)
			nvl_bdev_set_availability(ns->user, ns->gone ? NVL_BDEV_GONE : NVL_BDEV_BACK);
		if (!ns->gone && ns->user)
			nvl_target_resize_bdev(target, ns->user, ns->blocks);
		else if (!ns->gone && make_bdev(target, drive, ns, &err))
			nvl_warn_limited("namespace %u of '%s' gets no bdev: %s; once that is free, call "
					 "bdev_nvme_reset_controller",
					 ns->nsid, drive->opts.name, err.message);
	}
}

/* On the drive's monitor, which must not wait for the control thread: that may be waiting for the monitor. */
bool nvl_target_follow_drive(struct nvl_drive *drive)
{
	struct nvl_target *target = nvl_container_of(drive->env, struct nvl_target, drive_env);

	if (pthread_mutex_trylock(&target->control))
		return false;
	pthread_mutex_lock(&target->lock);
	follow_namespaces(target, drive);
	nvl_target_end(target);
	return true;
}

int nvl_target_reset_drive(struct nvl_target *target, struct nvl_drive *drive, const char *address,
			   struct nvl_error *err)
{
	struct nvl_error reason;
	int rc = target->is_rehearsal ? 0
				      : nvl_unlocked(target, nvl_nvme_reset(drive->ctrlr, address, &reason));

	if (rc == -ESTALE)
		return nvl_fail(err, ESTALE,
				"%s; to use it, remove the namespaces of '%s', detach that, and attach anew",
				reason.message, drive->opts.name);
	if (rc)
		return nvl_fail(err, -rc, "%s", reason.message);
	memmove(drive->opts.at.traddr, address, strlen(address) + 1);
	return 0;
}

static bool is_same_place(const struct nvl_drive_opts *a, const struct nvl_drive_opts *b)
{
	return !strcmp(a->trtype, b->trtype) && !strcmp(a->at.traddr, b->at.traddr) &&
	       (!nvl_drive_is_remote(a) ||
		(!strcmp(a->at.trsvcid, b->at.trsvcid) && !strcmp(a->at.subnqn, b->at.subnqn)));
}

/* A remote controller that is attached again connects as it did before. */
static bool connects_alike(const struct nvl_nvme_remote *a, const struct nvl_nvme_remote *b)
{
	return !strcmp(a->hostnqn, b->hostnqn) && !strcmp(a->hostaddr, b->hostaddr) &&
	       !strcmp(a->priority, b->priority) && a->hdgst == b->hdgst && a->ddgst == b->ddgst &&
	       a->tls_key == b->tls_key && a->dhchap.host == b->dhchap.host &&
	       a->dhchap.ctrlr == b->dhchap.ctrlr;
}

/* Sets `*failed` if the name is that of a controller that has failed, which is then attached again. */
static int check_new(struct nvl_target *target, const struct nvl_drive_opts *opts, struct nvl_drive **failed,
		     struct nvl_error *err)
{
	nvl_list_for_each(other, &target->drives, struct nvl_drive, link) {
		bool same_name = !strcmp(other->opts.name, opts->name),
		     same_place = is_same_place(&other->opts, opts);
		bool has_failed = nvl_load(other->ctrlr->state) == NVL_NVME_FAILED;
		bool may_have_moved = !nvl_drive_is_remote(opts) && !nvl_drive_is_remote(&other->opts);

		if (same_name && has_failed &&
		    (may_have_moved || (same_place && connects_alike(&other->opts.at, &opts->at))))
			*failed = other;
		else if (same_name || same_place)
			return nvl_fail(
				err, EEXIST, "a controller with the name '%s' and traddr %s already exists%s",
				other->opts.name, other->opts.at.traddr,
				has_failed ? "; it has failed: attach it as it was, or detach it" : "");
	}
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

int nvl_target_set_drive_keys(struct nvl_target *target, struct nvl_drive *drive, const char *key,
			      const char *ctrlr_key, struct nvl_error *err)
{
	struct nvl_dhchap_keys keys;

	if (!nvl_drive_is_remote(&drive->opts))
		return nvl_fail(err, EINVAL, "name '%s' is a PCIe drive, which has no keys",
				drive->opts.name);

	int rc = nvl_keyring_look_up_dhchap(&target->keyring, key, ctrlr_key, &keys.host, &keys.ctrlr, err);

	if (!rc && !target->is_rehearsal)
		rc = nvl_unlocked(target, nvl_nvme_set_keys(drive->ctrlr, &keys, err));
	if (rc)
		return rc;
	hold_keys(&keys);
	drop_keys(&drive->opts.at.dhchap);
	drive->opts.at.dhchap = keys;
	NVL_TEXT_COPY(drive->opts.dhchap_key, key);
	NVL_TEXT_COPY(drive->opts.dhchap_ctrlr_key, ctrlr_key);
	return 0;
}

int nvl_target_attach_drive(struct nvl_target *target, const struct nvl_drive_opts *opts,
			    struct nvl_drive **out, struct nvl_error *err)
{
	struct nvl_drive_opts settled = *opts;
	struct nvl_drive *drive = NULL;
	int rc = nvl_drive_opts_settle(&settled, err);

	if (!rc)
		rc = nvl_keyring_look_up(&target->keyring, "psk", settled.psk, NVL_KEY_TLS,
					 &settled.at.tls_key, err);
	if (!rc)
		rc = nvl_keyring_look_up_dhchap(&target->keyring, opts->dhchap_key, opts->dhchap_ctrlr_key,
						&settled.at.dhchap.host, &settled.at.dhchap.ctrlr, err);
	if (!rc)
		rc = check_new(target, &settled, &drive, err);
	*out = drive;
	if (!rc && drive)
		return nvl_target_reset_drive(target, drive, settled.at.traddr, err);
	if (!rc)
		rc = target->is_rehearsal
			     ? nvl_rehearse_attach(target, &settled, &drive, err)
			     : nvl_unlocked(target,
					    nvl_drive_attach(&settled, &target->drive_env, &drive, err));
	if (rc)
		return rc;
	hold_keys(&settled.at.dhchap);
	*out = drive;
	if (target->is_rehearsal)
		return 0;

	struct nvl_nvme_identity *id = &drive->ctrlr->id;
	unsigned count = id->ns_count;

	nvl_list_append(&target->drives, &drive->link);
	for (unsigned i = 0; !rc && i < count; i++)
		rc = make_bdev(target, drive, &id->ns[i], err);
	if (!rc)
		rc = nvl_drive_start(drive, err);
	if (rc) {
		nvl_target_detach_drive(target, drive, NULL);
		return rc;
	}
	nvl_notice("attached %s as %s: %s, serial %s, %u namespaces", drive->ctrlr->address, settled.name,
		   id->model, id->serial, count);
	return 0;
}

int nvl_target_detach_drive(struct nvl_target *target, struct nvl_drive *drive, struct nvl_error *err)
{
	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link)
		if (nvl_drive_of(bdev) == drive && nvl_bdev_check_unused(bdev, err))
			return -EBUSY;
	nvl_list_remove(&drive->link);
	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link)
		if (nvl_drive_of(bdev) == drive)
			nvl_target_delete_bdev(target, bdev, NULL);

	struct nvl_dhchap_keys keys = drive->opts.at.dhchap;

	nvl_unlocked(target, ((target->is_rehearsal ? nvl_rehearse_detach : nvl_drive_detach)(drive), 0));
	drop_keys(&keys);
	return 0;
}
