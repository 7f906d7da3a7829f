#include "nvmf/claim.h"

static bool overlaps(const struct nvl_claim *claim, uint64_t start, uint64_t end)
{
	return claim->start < end && start < claim->end;
}

/* With the mutex. Looks at the locks before `until`. */
static bool is_locked(struct nvl_ns *ns, const struct nvl_req *until, uint64_t start, uint64_t end)
{
	nvl_list_for_each(other, &ns->locks, struct nvl_req, claim.lock_link) {
		if (other == until)
			break;
		if (overlaps(&other->claim, start, end))
			return true;
	}
	return false;
}

bool nvl_claim_meets_lock(struct nvl_ns *ns, uint64_t start, uint64_t len)
{
	pthread_mutex_lock(&ns->locks_mutex);

	bool meets = is_locked(ns, NULL, start, start + len);

	pthread_mutex_unlock(&ns->locks_mutex);
	return meets;
}

static struct nvl_req *req_of(struct nvl_msg *msg)
{
	return nvl_container_of(msg, struct nvl_req, io.msg);
}

static void go_on(struct nvl_msg *msg)
{
	req_of(msg)->claim.next(req_of(msg));
}

/* Locks are granted in the order of their coming. */
void nvl_claim_lock(struct nvl_req *req, uint64_t start, uint64_t len, void (*next)(struct nvl_req *req))
{
	struct nvl_ns *ns = req->ns;

	nvl_claim_list(req, start, len);
	nvl_count(ns->bdev->channel[req->reactor->index]->in_flight, 1);
	req->claim.is_locked = true;
	req->claim.next = next;
	pthread_mutex_lock(&ns->locks_mutex);

	bool granted = req->claim.is_granted = !is_locked(ns, NULL, start, start + len);

	nvl_list_append(&ns->locks, &req->claim.lock_link);
	nvl_count(ns->lock_count, 1);
	pthread_mutex_unlock(&ns->locks_mutex);
	if (granted)
		next(req);
}

void nvl_claim_unlock(struct nvl_req *req)
{
	struct nvl_ns *ns = req->ns;

	req->claim.is_locked = false;
	pthread_mutex_lock(&ns->locks_mutex);
	nvl_list_remove(&req->claim.lock_link);
	nvl_count(ns->lock_count, -1);
	nvl_list_for_each(waiter, &ns->locks, struct nvl_req, claim.lock_link) {
		struct nvl_claim *claim = &waiter->claim;

		if (claim->is_granted || !overlaps(claim, req->claim.start, req->claim.end) ||
		    is_locked(ns, waiter, claim->start, claim->end))
			continue;
		claim->is_granted = true;
		nvl_post(waiter->reactor, &waiter->io.msg, go_on);
	}
	pthread_mutex_unlock(&ns->locks_mutex);
	nvl_count(ns->bdev->channel[req->reactor->index]->in_flight, -1);
}

static struct nvl_poll_group *group_at_stop(const struct nvl_req *req)
{
	return &req->qp->transport->nvmf->groups[req->claim.stop];
}

/* Writes that have a lock are in order with an overlapping one already. */
static bool must_wait(const struct nvl_req *req)
{
	if (req->claim.tour == NVL_TOUR_NONE)
		return false;
	nvl_list_for_each(other, &group_at_stop(req)->writes, struct nvl_req, claim.link) {
		if (other->claim.number > req->claim.toured_number)
			break;
		if (other->ns != req->ns || other->claim.start == NVL_CLAIM_RESERVATION)
			continue;
		if (req->claim.tour == NVL_TOUR_ALL ||
		    (!other->claim.is_locked && overlaps(&other->claim, req->claim.start, req->claim.end)))
			return true;
	}
	return false;
}

static void arrive(struct nvl_msg *msg);

static void wait_or_travel(struct nvl_req *req)
{
	if (must_wait(req))
		nvl_list_append(&group_at_stop(req)->tours, &req->io.link);
	else if (++req->claim.stop < req->qp->transport->nvmf->reactors->count)
		nvl_post(group_at_stop(req)->reactor, &req->io.msg, arrive);
	else
		nvl_post(req->reactor, &req->io.msg, go_on);
}

/* Whatever begins here from now on has seen the lock, and the namespace's reservation. */
static void arrive(struct nvl_msg *msg)
{
	struct nvl_req *req = req_of(msg);

	req->claim.toured_number = group_at_stop(req)->writes_begun;
	wait_or_travel(req);
}

void nvl_resume_tours(struct nvl_task *task)
{
	struct nvl_list waiting;

	nvl_list_take_all(&waiting, &nvl_container_of(task, struct nvl_poll_group, resume_tours)->tours);
	nvl_list_drain(req, &waiting, struct nvl_req, io.link)
		wait_or_travel(req);
}

void nvl_claim_tour(struct nvl_req *req, enum nvl_tour tour, void (*next)(struct nvl_req *req))
{
	req->claim.tour = (uint8_t)tour;
	req->claim.next = next;
	req->claim.stop = 0;
	nvl_post(group_at_stop(req)->reactor, &req->io.msg, arrive);
}
