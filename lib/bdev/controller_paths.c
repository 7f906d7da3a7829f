/* Giving a controller more paths, and taking them away, while its bdevs are in use. */
#include "bdev/controller.h"

#include "util/clock.h"

unsigned nvl_controller_paths(struct nvl_controller *controller,
			      struct nvl_controller *paths[NVL_HEAD_PATHS_MAX])
{
	unsigned count = 0;

	nvl_list_for_each(path, &controller->paths, struct nvl_controller, link)
		paths[count++] = path;
	if (!count)
		paths[count++] = controller;
	return count;
}

struct nvl_controller *nvl_controller_live_path(struct nvl_controller *controller)
{
	nvl_list_for_each(path, &controller->paths, struct nvl_controller, link)
		if (nvl_load(path->ctrlr->state) == NVL_NVME_ENABLED)
			return path;
	return nvl_list_first(&controller->paths, struct nvl_controller, link) ?: controller;
}

/* The caller may hold locks that a monitor takes after its own, so it only ever tries this one. A head's
 * monitor waits for no other machine, and soon lets go. */
static void lock_monitor(struct nvl_nvme_ctrlr *head)
{
	while (pthread_mutex_trylock(&head->monitor.lock))
		nvl_clock_sleep(100 * USEC);
}

static bool tell_head(struct nvl_nvme_user *user)
{
	return nvl_nvme_follow_path(nvl_container_of(user, struct nvl_controller, user)->ctrlr);
}

static void serve_head(struct nvl_controller *path)
{
	path->user.namespaces_changed = tell_head;
	path->user.expected_data = nvl_nvme_routed_expected_data;
}

/* Bdevs point to `controller` and to its lanes, so those get the head. `spare` has been made for the head,
 * and gets the first path in exchange. */
struct exchange {
	struct nvl_controller *controller, *spare;
};

static void exchange_queues(struct nvl_reactor *reactor, void *arg)
{
	const struct exchange *exchange = arg;
	struct nvl_nvme_ctrlr *first = exchange->controller->ctrlr, *head = exchange->spare->ctrlr;

	for (unsigned i = 0; i < head->queue_count; i++) {
		if (head->queues[i]->reactor != reactor)
			continue;
		nvl_nvme_take_queue(head->queues[i], first->queues[i]);
		exchange->controller->lane[i].queue = head->queues[i];
		exchange->spare->lane[i].queue = first->queues[i];
	}
	for (unsigned i = 0; i < head->id.ns_count; i++)
		nvl_controller_redirect_channels(&head->id.ns[i], reactor);
}

static void exchange_ctrlrs(struct nvl_controller *controller, struct nvl_controller *spare)
{
	struct nvl_nvme_ctrlr *first = controller->ctrlr, *head = spare->ctrlr;
	struct nvl_reactors users = { .count = controller->user_count };

	memcpy(users.at, controller->users, sizeof(users.at));
	nvl_nvme_take_namespaces(head, first);
	nvl_reactors_call(&users, exchange_queues, &(struct exchange){ controller, spare });
	for (unsigned i = 0; i < head->id.ns_count; i++)
		nvl_controller_redirect_bdev(&head->id.ns[i]);
	nvl_store(controller->ctrlr, head);
	spare->ctrlr = first;
	serve_head(spare);
	nvl_store(head->monitor.user, &controller->user);
	nvl_store(first->monitor.user, &spare->user);
	/* The keys go with the connections. */
	controller->opts.at.tls_key = NULL;
	controller->opts.at.dhchap = (struct nvl_dhchap_keys){ 0 };
	nvl_list_append(&controller->paths, &spare->link);
	nvl_nvme_finish_head(head, first);
}

/* On success the caller holds the lock of the head's monitor, in place of that of the first path's. */
static int add_head(struct nvl_controller *controller, struct nvl_error *err)
{
	struct nvl_nvme_ctrlr *first = controller->ctrlr, *head = nvl_nvme_new_head(first);
	struct nvl_controller *spare = head ? nvl_controller_new_like(controller, head) : NULL;

	if (head)
		lock_monitor(head);

	int rc = spare ? nvl_controller_start(spare, err) : nvl_fail_no_memory(err);

	if (!rc) {
		exchange_ctrlrs(controller, spare);
		pthread_mutex_unlock(&first->monitor.lock);
		return 0;
	}
	if (head) {
		pthread_mutex_unlock(&head->monitor.lock);
		nvl_nvme_discard_first_path(head);
	}
	if (spare) {
		spare->opts.at.tls_key = NULL;
		nvl_controller_detach(spare);
	} else if (head) {
		nvl_nvme_detach(head);
	}
	return rc;
}

int nvl_controller_add_path(struct nvl_controller *controller, struct nvl_controller *path, bool is_failover,
			    struct nvl_error *err)
{
	int rc = nvl_nvme_check_path(controller->ctrlr, path->ctrlr, is_failover, err);

	if (!rc && !nvl_controller_has_head(controller))
		rc = add_head(controller, err);
	if (!rc)
		rc = nvl_nvme_add_path(controller->ctrlr, path->ctrlr, err);
	if (rc)
		return rc;
	serve_head(path);
	rc = nvl_controller_start(path, err);
	if (rc) {
		nvl_nvme_drop_path(path->ctrlr);
		return rc;
	}
	nvl_nvme_set_failover(controller->ctrlr, is_failover);
	nvl_nvme_use_path(path->ctrlr);
	nvl_list_append(&controller->paths, &path->link);
	return 0;
}

void nvl_controller_remove_path(struct nvl_controller *controller, struct nvl_controller *path)
{
	lock_monitor(controller->ctrlr);
	nvl_nvme_drop_path(path->ctrlr);
	pthread_mutex_unlock(&controller->ctrlr->monitor.lock);
	nvl_list_remove(&path->link);
}
