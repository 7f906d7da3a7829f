/* Pausing all queue pairs for an upgrade, and resuming them. The control thread does both in rounds, each of
 * which visits every reactor. */
#include "nvmf/carry.h"

#include "util/clock.h"

/* A write is refused if one that arrived 0.4 s later has begun first; see bdev/slow_writes.c. So parked
 * commands begin in batches, the oldest first, and each batch spans at most this time. */
#define BATCH_SPAN (200 * MSEC)
/* After a longer pause, the input that has lain unread is parked too before the first batch. */
#define LONG_PAUSE (300 * MSEC)
#define READING_MAX (100 * MSEC)
#define READING_STEP (1 * MSEC)
/* A withdrawal takes this many messages at most: to the request's reactor, a lock's grant, and back. */
#define WITHDRAWAL_MESSAGES 3U

struct findings {
	/* Of the oldest command that has to end before the pause is complete. */
	struct nvl_subsystem *subsystem; /* NULL if there is none */
	uint32_t nsid;
	uint64_t received_at;

	uint64_t parked, oldest_parked;
	bool has_withdrawn;
};

struct round {
	struct nvl_nvmf *nvmf;
	void (*visit)(struct nvl_qpair *qp, uint64_t until, struct findings *findings);
	uint64_t until;
	struct findings of[NVL_MAX_REACTORS];
};

static void visit_group(struct nvl_reactor *reactor, void *arg)
{
	struct round *round = arg;
	struct findings findings = { .received_at = UINT64_MAX, .oldest_parked = UINT64_MAX };

	nvl_list_for_each(qp, &round->nvmf->groups[reactor->index].qpairs, struct nvl_qpair, link)
		if (qp->slots_busy)
			round->visit(qp, round->until, &findings);
	round->of[reactor->index] = findings;
}

static struct findings take_round(struct nvl_nvmf *nvmf,
				  void (*visit)(struct nvl_qpair *, uint64_t, struct findings *),
				  uint64_t until)
{
	struct round round = { nvmf, visit, until };
	struct findings *all = round.of;

	nvl_reactors_call(nvmf->reactors, visit_group, &round);
	for (const struct findings *one = all + 1; one < all + nvmf->reactors->count; one++) {
		if (one->received_at < all->received_at) {
			all->subsystem = one->subsystem;
			all->nsid = one->nsid;
			all->received_at = one->received_at;
		}
		all->parked += one->parked;
		all->oldest_parked = NVL_MIN(all->oldest_parked, one->oldest_parked);
		all->has_withdrawn |= one->has_withdrawn;
	}
	return *all;
}

/* An Abort needs no disk, and is answered within a few turns. */
static bool is_under_way(const struct nvl_req *req)
{
	return req->state == NVL_REQ_RUNNING ||
	       (req->state == NVL_REQ_HELD && !req->qp->qid && req->cmd.opcode == NVL_OPC_ABORT);
}

static void withdraw_or_note(struct nvl_qpair *qp, NVL_UNUSED uint64_t until, struct findings *findings)
{
	for (uint32_t i = 0; i < qp->slots_made; i++) {
		struct nvl_req *req = nvl_qpair_slot(qp, i);

		if (req->state == NVL_REQ_RUNNING)
			nvl_req_try_to_withdraw(req);
		if (is_under_way(req) && req->received_at < findings->received_at) {
			findings->subsystem = qp->subsystem;
			findings->nsid = req->cmd.opcode == NVL_OPC_FABRICS ? 0 : req->cmd.nsid;
			findings->received_at = req->received_at;
		}
	}
}

static bool is_still(struct nvl_nvmf *nvmf, struct findings *findings)
{
	*findings = take_round(nvmf, withdraw_or_note, 0);
	return !findings->subsystem;
}

static int blame(const struct findings *findings, uint64_t patience, struct nvl_error *err)
{
	const struct nvl_ns *ns = nvl_ns_find(findings->subsystem, findings->nsid);

	if (!ns)
		ns = nvl_subsystem_find_busy(findings->subsystem);
	if (!ns)
		return nvl_fail(err, ETIMEDOUT, "a command for %s has not ended within %" PRIu64 " ms",
				findings->subsystem->opts.nqn, patience / MSEC);
	return nvl_fail(err, ETIMEDOUT,
			"bdev '%s' has not ended a command for namespace %u of %s within %" PRIu64 " ms",
			ns->bdev->opts.name, ns->opts.nsid, findings->subsystem->opts.nqn, patience / MSEC);
}

static void pause_group(struct nvl_reactor *reactor, void *nvmf)
{
	struct nvl_poll_group *group = &((struct nvl_nvmf *)nvmf)->groups[reactor->index];

	group->paused = true;
	nvl_list_for_each(qp, &group->qpairs, struct nvl_qpair, link)
		nvl_qpair_pause(qp);
	nvl_timer_cancel(&reactor->timers, &group->feed_again);
}

void nvl_nvmf_stop_commands(struct nvl_nvmf *nvmf, uint64_t since)
{
	nvmf->paused_at = since;
	nvl_reactors_call(nvmf->reactors, pause_group, nvmf);
}

/* Nothing is withdrawn while any reactor can still begin a write, which could then pass a withdrawn one. */
int nvl_nvmf_pause(struct nvl_nvmf *nvmf, uint64_t patience, struct nvl_error *err)
{
	struct findings findings;

	nvl_nvmf_stop_commands(nvmf, nvl_clock_now());
	nvl_store(nvmf->withdraws, true);

	bool has_paused = nvl_wait_until(is_still(nvmf, &findings), patience);

	for (unsigned i = 0; !has_paused && i < WITHDRAWAL_MESSAGES; i++)
		nvl_reactors_sync(nvmf->reactors);
	nvl_store(nvmf->withdraws, false);
	if (has_paused)
		return 0;
	return blame(&findings, patience, err);
}

static void begin_and_count(struct nvl_qpair *qp, uint64_t until, struct findings *findings)
{
	if (until)
		nvl_qpair_unpark(qp, until);
	nvl_list_for_each(req, &qp->parked, struct nvl_req, link) {
		findings->parked++;
		findings->oldest_parked = NVL_MIN(findings->oldest_parked, nvl_req_parked_since(req));
		findings->has_withdrawn |= req->was_withdrawn && req->has_own_origin;
	}
}

/* Parked writes hold their data, so the reading stops well before the memory for that runs out. */
static void read_waiting_input(struct nvl_nvmf *nvmf, struct findings *findings)
{
	uint64_t deadline = nvl_clock_now() + READING_MAX, before;
	uint64_t most = nvl_load(nvmf->reactors->connection_memory) / 4 / NVL_BUF_SMALL;

	do {
		before = findings->parked;
		nvl_clock_sleep(READING_STEP);
		nvl_reactors_sync(nvmf->reactors);
		*findings = take_round(nvmf, begin_and_count, 0);
	} while (findings->parked > before && findings->parked < most && nvl_clock_now() < deadline);
}

static void resume_group(struct nvl_reactor *reactor, void *nvmf)
{
	struct nvl_poll_group *group = &((struct nvl_nvmf *)nvmf)->groups[reactor->index];

	group->paused = false;
	nvl_list_for_each(qp, &group->qpairs, struct nvl_qpair, link)
		nvl_qpair_resume(qp);
}

/* A withdrawn write is not judged again, so it must have its place back before any new write can begin. */
void nvl_nvmf_resume(struct nvl_nvmf *nvmf)
{
	if (!nvmf->paused_at)
		return;
	nvl_ctrlrs_end_restoring(nvmf);

	struct findings findings = take_round(nvmf, begin_and_count, 0);

	if (nvl_clock_now() >= nvmf->paused_at + LONG_PAUSE)
		read_waiting_input(nvmf, &findings);

	uint64_t now = nvl_clock_now();

	while (findings.has_withdrawn || (findings.parked && findings.oldest_parked + BATCH_SPAN < now))
		findings = take_round(nvmf, begin_and_count, findings.oldest_parked + BATCH_SPAN);
	nvl_reactors_call(nvmf->reactors, resume_group, nvmf);
	nvmf->paused_at = 0;
}
