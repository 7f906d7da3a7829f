/* A device, with a completion queue and a shared receive queue on each reactor. */
#include "nvmf_rdma/conn.h"

#include "util/log.h"

#include <fcntl.h>
#include <stdlib.h>

#define for_each_group(item, device)                                                                         \
	for (unsigned index = 0; index < NVL_MAX_REACTORS; index++)                                          \
		for (struct nvl_rdma_group *item = (device)->group[index]; (item); (item) = NULL) /* NOLINT  \
												   */

static void start_group(struct nvl_reactor *reactor, void *device)
{
	struct nvl_rdma_group *group = ((struct nvl_rdma_device *)device)->group[reactor->index];

	if (!group)
		return;
	nvl_rdma_cq_attach(&group->cq, reactor);
	if (group->srq)
		nvl_rdma_receives_start(&group->shared, group, NULL, group->srq_depth, &group->start_error);
}

static void stop_group(struct nvl_reactor *reactor, void *device)
{
	struct nvl_rdma_group *group = ((struct nvl_rdma_device *)device)->group[reactor->index];

	if (!group)
		return;
	nvl_timer_cancel(&reactor->timers, &group->backlog.heartbeat);
	nvl_rdma_cq_detach(&group->cq);
	nvl_rdma_receives_stop(&group->shared);
}

static void free_receives(struct nvl_reactor *reactor, void *device)
{
	struct nvl_rdma_group *group = ((struct nvl_rdma_device *)device)->group[reactor->index];

	if (group)
		nvl_rdma_receives_free(&group->shared);
}

void nvl_rdma_device_close(struct nvl_rdma_device *device)
{
	struct nvl_rdma_transport *rdma = device->rdma;

	pthread_mutex_lock(&rdma->devices_lock);
	nvl_list_remove(&device->link);
	pthread_mutex_unlock(&rdma->devices_lock);
	nvl_reactors_call(rdma->base.nvmf->reactors, stop_group, device);
	for_each_group(group, device)
		if (group->srq)
			ibv_destroy_srq(group->srq);
	nvl_reactors_call(rdma->base.nvmf->reactors, free_receives, device);
	for_each_group(group, device) {
		nvl_rdma_cq_destroy(&group->cq);
		nvl_rdma_keys_free(&group->keys);
		free(group);
	}
	nvl_rdma_domain_put(device->domain);
	if (device->removal_id)
		rdma_destroy_id(device->removal_id);
	free(device);
}

static int add_group(struct nvl_rdma_device *device, struct nvl_reactor *reactor, struct nvl_error *err)
{
	const struct nvl_rdma_transport *rdma = device->rdma;
	struct nvl_rdma_domain *domain = device->domain;
	struct nvl_rdma_group *group = nvl_alloc_lines(sizeof(*group));

	if (!group)
		return nvl_fail_no_memory(err);
	device->group[reactor->index] = group;
	group->device = device;
	group->reactor = reactor;
	group->keys.domain = domain;
	group->capsule_data = NVL_MAX(rdma->base.opts.in_capsule_data_size,
				      NVL_RDMA_DESCRIPTORS_MAX * (uint32_t)sizeof(struct nvl_keyed_sgl));
	/* On iWARP each connection has its own protection domain, and one that finds no receive is ended. */
	if (!rdma->opts.no_srq && !nvl_rdma_is_iwarp(domain) && domain->limits.max_srq > 0 &&
	    domain->limits.max_srq_sge >= 2) {
		group->srq_depth =
			NVL_MIN(rdma->opts.max_srq_depth,
				(uint32_t)NVL_MIN(domain->limits.max_srq_wr, domain->limits.max_cqe / 2));
		group->completions_promised = group->srq_depth;
		group->srq = ibv_create_srq(domain->pd,
					    &(struct ibv_srq_init_attr){ .attr = { group->srq_depth, 2 } });
		if (!group->srq)
			return nvl_rdma_fail(err, errno, "make a shared receive queue (no_srq needs none)",
					     domain->name);
	}

	/* Some devices cannot enlarge a completion queue, so it starts with room for connections as well as
	 * for the shared receives. The 1 is subtracted to keep the sum below a power of two. */
	unsigned entries = rdma->opts.num_cqe + (group->srq ? group->srq_depth - 1 : 0);
	int rc = nvl_rdma_cq_create(&group->cq, domain, entries, reactor->index, err);

	group->cq.handle = nvl_rdma_take_completions;
	return rc;
}

static int start_groups(struct nvl_rdma_device *device, struct nvl_error *err)
{
	struct nvl_reactors *reactors = device->rdma->base.nvmf->reactors;

	for (unsigned i = 0; i < reactors->count; i++) {
		int rc = device->rdma->env.sockets->placement.reactor[i].usable
				 ? add_group(device, reactors->at[i], err)
				 : 0;

		if (rc)
			return rc;
	}
	nvl_reactors_call(reactors, start_group, device);
	for_each_group(group, device)
		if (group->start_error.code)
			return nvl_fail(err, group->start_error.code, "%s; or lower max_srq_depth, %u",
					group->start_error.message, group->srq_depth);
	return 0;
}

/* Binds an ID whose only purpose is to receive the device's removal event. No other ID can do that: a
 * wildcard listener belongs to no device, and the other IDs are destroyed before the device's queues are. */
static void bind_removal_id(struct nvl_rdma_device *device, struct rdma_cm_id *beside)
{
	union nvl_endpoint at;

	memcpy(&at, rdma_get_local_addr(beside), sizeof(at));
	at.v4.sin_port = 0; /* the port has the same offset for IPv6 */
	if (rdma_create_id(device->rdma->channel, &device->removal_id, NULL, RDMA_PS_TCP) ||
	    rdma_bind_addr(device->removal_id, &at.any) || device->removal_id->verbs != beside->verbs)
		nvl_warn("cannot watch for the removal of the RDMA device %s; stop the target before "
			 "removing it",
			 device->domain->name);
}

int nvl_rdma_device_get(struct nvl_rdma_transport *rdma, struct rdma_cm_id *id, struct nvl_rdma_device **out,
			struct nvl_error *err)
{
	struct ibv_context *verbs = id->verbs;

	nvl_assert_locked(&rdma->lock);
	nvl_list_for_each(known, &rdma->devices, struct nvl_rdma_device, link) {
		*out = known;
		if (known->domain->verbs == verbs)
			return known->is_lost ? nvl_fail(err, ENODEV, "%s is going away", known->domain->name)
					      : 0;
	}

	struct nvl_rdma_device *device = calloc(1, sizeof(*device));
	int rc = device ? nvl_rdma_domain_get(verbs, &device->domain, err) : nvl_fail_no_memory(err);

	if (rc) {
		free(device);
		return rc;
	}
	device->rdma = rdma;
	nvl_list_init(&device->conns);
	bind_removal_id(device, id);
	/* Reading an event must not block. An event that poll has reported disappears if its queue pair is
	 * destroyed, which the initiator may do at any time. */
	fcntl(verbs->async_fd, F_SETFL, O_NONBLOCK);
	rc = start_groups(device, err);
	if (rc) {
		nvl_rdma_device_close(device);
		return rc;
	}
	pthread_mutex_lock(&rdma->devices_lock);
	nvl_list_append(&rdma->devices, &device->link);
	pthread_mutex_unlock(&rdma->devices_lock);
	*out = device;
	return 0;
}

void nvl_rdma_report(struct nvl_transport *transport, unsigned reactor,
		     void (*take)(void *context, const struct nvl_rdma_report *report), void *context)
{
	struct nvl_rdma_transport *rdma = nvl_rdma_of(transport);

	pthread_mutex_lock(&rdma->devices_lock);
	nvl_list_for_each(device, &rdma->devices, struct nvl_rdma_device, link) {
		const struct nvl_rdma_group *group = device->group[reactor];

		if (!group)
			continue;

		const struct nvl_rdma_counts *counts = &group->counts;

		take(context,
		     &(struct nvl_rdma_report){
			     .device = device->domain->name,
			     .has_srq = group->srq != NULL,
			     .polls = nvl_load(group->cq.polls),
			     .idle_polls = nvl_load(group->cq.idle_polls),
			     .completions = nvl_load(group->cq.completions),
			     .armings = nvl_load(group->cq.armings),
			     .counts = { nvl_load(counts->requests), nvl_load(counts->early_requests),
					 nvl_load(counts->sends), nvl_load(counts->send_calls),
					 nvl_load(counts->receives), nvl_load(counts->receive_calls) } });
	}
	pthread_mutex_unlock(&rdma->devices_lock);
}
