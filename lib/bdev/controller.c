/* Attaching a controller, and giving its queues to reactors. */
#include "bdev/controller.h"

#include "util/log.h"

#include <stdlib.h>

static void ring_doorbell(struct nvl_task *task)
{
	nvl_nvme_ring(nvl_container_of(task, struct nvl_controller_lane, doorbell)->queue);
}

static enum nvl_progress poll_lane(struct nvl_poller *poller)
{
	struct nvl_controller_lane *lane = nvl_container_of(poller, struct nvl_controller_lane, poller);

	/* The visit that thaws a frozen queue starts its poller again. */
	if (!nvl_nvme_poll(lane->queue, lane->reactor->now))
		return lane->queue->outstanding && lane->queue->state == NVL_NVME_ENABLED ? NVL_WAITING
											  : NVL_IDLE;
	nvl_defer(lane->reactor, &lane->doorbell);
	return NVL_WORKED;
}

struct visit {
	struct nvl_controller *controller;
	nvl_nvme_queue_fn *fn; /* NULL stops the lanes */
	void *arg;
};

static void visit_own_lanes(struct nvl_reactor *reactor, void *arg)
{
	const struct visit *visit = arg;

	for (unsigned i = 0; i < visit->controller->ctrlr->queue_count; i++) {
		struct nvl_controller_lane *lane = &visit->controller->lane[i];

		if (lane->reactor != reactor)
			continue;
		if (visit->fn) {
			visit->fn(lane->queue, reactor->now, visit->arg);
			nvl_poller_start(reactor, &lane->poller);
			nvl_defer(reactor, &lane->doorbell);
		} else {
			nvl_list_remove(&lane->poller.link);
			nvl_list_remove(&lane->doorbell.link);
		}
	}
}

static void stay_connected(void *arg)
{
	const struct visit *visit = arg;

	nvl_nvme_stay_connected(visit->controller->ctrlr);
}

/* Only the reactors that have lanes: another may be lent to a thread that is busy elsewhere. */
static void visit_lanes(struct nvl_nvme_user *user, nvl_nvme_queue_fn *fn, void *arg)
{
	struct visit visit = { nvl_container_of(user, struct nvl_controller, user), fn, arg };
	struct nvl_reactors users = { .count = visit.controller->user_count };

	memcpy(users.at, visit.controller->users, sizeof(users.at));
	nvl_reactors_call_while(&users, visit_own_lanes, &visit, stay_connected);
}

static bool report_change(struct nvl_nvme_user *user)
{
	struct nvl_controller *controller = nvl_container_of(user, struct nvl_controller, user);

	return !controller->env->namespaces_changed || controller->env->namespaces_changed(controller);
}

static const uint8_t *expected_data(const struct nvl_nvme_io *io)
{
	return nvl_container_of(io, struct nvl_bdev_io, scratch)->expected;
}

static void choose_users(const char *name, const struct nvl_controller_env *env, struct nvl_reactors *users)
{
	users->count = 0;
	for (unsigned i = 0; i < env->reactors->count; i++)
		if (!env->is_used_on || env->is_used_on(name, i))
			users->at[users->count++] = env->reactors->at[i];
	if (!users->count)
		users->at[users->count++] = env->reactors->at[0];
}

static int open_ctrlr(struct nvl_controller *controller, unsigned queues, struct nvl_error *err)
{
	const struct nvl_controller_opts *own = &controller->opts;
	struct nvl_nvme_opts opts = *controller->env->nvme_opts;
	int nodes[NVL_NVME_MAX_QUEUES];

	opts.avoid_write_zeroes = own->avoid_write_zeroes;
	opts.io_queue_size = own->io_queue_size ? own->io_queue_size + 1 : 0;
	if (own->ctrlr_loss_timeout_sec)
		opts.ctrlr_loss_timeout_sec = own->ctrlr_loss_timeout_sec;
	if (own->reconnect_delay_sec)
		opts.reconnect_delay_sec = own->reconnect_delay_sec;
	if (own->fast_io_fail_timeout_sec)
		opts.fast_io_fail_timeout_sec = own->fast_io_fail_timeout_sec;
	for (unsigned i = 0; i < queues; i++)
		nodes[i] = controller->users[i % controller->user_count]->node;
	return nvl_controller_is_remote(own)
		       ? nvl_nvme_attach_remote(&own->at, &opts, controller->env->sockets, queues, nodes,
						&controller->ctrlr, err)
		       : nvl_nvme_attach_pcie(own->at.traddr, &opts, queues, nodes, &controller->ctrlr, err);
}

static void make_lanes(struct nvl_controller *controller)
{
	struct nvl_nvme_ctrlr *ctrlr = controller->ctrlr;

	nvl_list_init(&controller->paths);
	for (unsigned i = 0; i < ctrlr->queue_count; i++) {
		ctrlr->queues[i]->reactor = controller->users[i % controller->user_count];
		controller->lane[i] = (struct nvl_controller_lane){ .queue = ctrlr->queues[i],
								    .reactor = ctrlr->queues[i]->reactor,
								    .poller.poll = poll_lane,
								    .doorbell.run = ring_doorbell };
	}
}

static void report_shortage(const struct nvl_controller *controller, unsigned wanted)
{
	const struct nvl_nvme_ctrlr *ctrlr = controller->ctrlr;

	if (ctrlr->queue_count < controller->user_count)
		nvl_notice(
			"controller %s has %u I/O queues for %u reactors, so some reactors hand their I/O to "
			"others",
			ctrlr->address, ctrlr->queue_count, controller->user_count);
	else if (ctrlr->queue_count < wanted)
		nvl_warn("controller %s has only %u of the %u I/O queues that were asked for", ctrlr->address,
			 ctrlr->queue_count, wanted);
}

int nvl_controller_attach(const struct nvl_controller_opts *opts, const struct nvl_controller_env *env,
			  struct nvl_controller **out, struct nvl_error *err)
{
	struct nvl_reactors users = { 0 };

	choose_users(opts->name, env, &users);

	unsigned wanted = users.count * NVL_MAX(opts->queues_per_core, 1) * (1 + opts->separate_write_queues);
	unsigned queues = NVL_MIN(NVL_MIN(wanted, opts->num_io_queues ? opts->num_io_queues : wanted),
				  NVL_NVME_MAX_QUEUES);
	struct nvl_controller *controller =
		nvl_alloc_lines(sizeof(*controller) + queues * sizeof(controller->lane[0]));

	if (!controller)
		return nvl_fail_no_memory(err);
	controller->opts = *opts;
	controller->env = env;
	controller->user = (struct nvl_nvme_user){ visit_lanes, report_change, expected_data };
	controller->user_count = users.count;
	memcpy(controller->users, users.at, sizeof(users.at));

	int rc = open_ctrlr(controller, queues, err);

	if (rc) {
		free(controller);
		return rc;
	}
	nvl_key_hold(opts->at.tls_key);
	make_lanes(controller);
	report_shortage(controller, wanted);
	*out = controller;
	return 0;
}

struct nvl_controller *nvl_controller_new_like(const struct nvl_controller *model,
					       struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_controller *controller =
		nvl_alloc_lines(sizeof(*controller) + ctrlr->queue_count * sizeof(controller->lane[0]));

	if (!controller)
		return NULL;
	controller->opts = model->opts;
	controller->ctrlr = ctrlr;
	controller->env = model->env;
	controller->user = (struct nvl_nvme_user){ .visit = visit_lanes };
	controller->user_count = model->user_count;
	memcpy(controller->users, model->users, sizeof(model->users));
	make_lanes(controller);
	return controller;
}

int nvl_controller_start(struct nvl_controller *controller, struct nvl_error *err)
{
	return nvl_nvme_start_monitor(controller->ctrlr, &controller->user, err);
}

/* The paths' monitors use the head, and the head's monitor and lanes use the paths. */
/* NOLINTNEXTLINE(misc-no-recursion): a path has no paths */
void nvl_controller_detach(struct nvl_controller *controller)
{
	nvl_list_for_each(path, &controller->paths, struct nvl_controller, link) {
		nvl_nvme_stop_using_path(path->ctrlr);
		nvl_nvme_stop_monitor(path->ctrlr);
	}
	nvl_nvme_stop_monitor(controller->ctrlr);
	visit_lanes(&controller->user, NULL, NULL);
	nvl_list_drain(path, &controller->paths, struct nvl_controller, link)
		nvl_controller_detach(path);
	nvl_nvme_detach(controller->ctrlr);
	nvl_key_drop(controller->opts.at.tls_key);
	free(controller);
}
