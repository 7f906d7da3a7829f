#include "nvmf/admission.h"

#include "nvmf/ctrlr.h"
#include "util/log.h"

/* So many discovery controllers of a listed host outlast all those of strangers: one for each of its paths.
 */
#define DISCOVERY_SHARE 8U
#define RESERVED_FRACTION 8U
/* Further pinned queue pairs go on counting as connections, which bounds their memory. */
#define PINNED_MAX 16384U

static const char no_controller_left[] = "the transport has max_controllers already";

void nvl_admission_init(struct nvl_admission *admission)
{
	nvl_conn_set_init(&admission->pending);
	nvl_conn_set_init(&admission->expected);
	nvl_conn_set_init(&admission->starting);
	nvl_conn_set_init(&admission->listed);
	nvl_conn_set_init(&admission->strangers);
	nvl_conn_set_init(&admission->host_conns);
	nvl_conn_set_init(&admission->host_ctrlrs);
	admission->descriptors = UINT_MAX;
}

static bool is_expected(const struct nvl_transport *transport, const char *address)
{
	return nvl_conn_set_count(&transport->admission.starting, address) &&
	       nvl_conn_set_count(&transport->admission.expected, address) <
		       transport->opts.max_io_qpairs_per_ctrlr;
}

void nvl_admission_add_pending(struct nvl_qpair *qp)
{
	struct nvl_admission *admission = &qp->transport->admission;

	nvl_conn_set_add(is_expected(qp->transport, qp->peer.traddr) ? &admission->expected
								     : &admission->pending,
			 &qp->admission.standing, qp->peer.traddr);
}

/* Both steps are under the lock. Otherwise the connection could be evicted before it is launched, or be added
 * to the set after its Connect has succeeded. */
void nvl_admission_launch(struct nvl_qpair *qp, struct nvl_reactor *reactor)
{
	struct nvl_transport *transport = qp->transport;

	pthread_mutex_lock(&transport->nvmf->lock);
	nvl_admission_add_pending(qp);
	nvl_qpair_launch(qp, reactor);
	pthread_mutex_unlock(&transport->nvmf->lock);
}

static void stop_counting_ctrlr(struct nvl_qpair *qp)
{
	qp->transport->controllers -= qp->admission.counts_as_ctrlr;
	qp->admission.counts_as_ctrlr = false;
	nvl_conn_set_remove(&qp->admission.standing);
	nvl_conn_set_remove(&qp->admission.ctrlr);
}

/* Its place among the controllers is free at once, so that nobody else can take it first. */
static void evict(struct nvl_conn_entry *entry, const char *shortage)
{
	struct nvl_qpair *qp = nvl_container_of(entry, struct nvl_qpair, admission.standing);

	stop_counting_ctrlr(qp);
	qp->admission.gives_way_for = shortage;
	nvl_qpair_signal(qp, NVL_SIGNAL_CLOSE);
}

static void choose_discovery(struct nvl_admission *admission, const char *newcomer, bool spares_listed,
			     struct nvl_conn_choice *choice)
{
	nvl_conn_set_choose(&admission->strangers, newcomer, 0, choice);
	nvl_conn_set_choose(&admission->listed, "", DISCOVERY_SHARE, choice);
	if (!choice->entry && !spares_listed)
		nvl_conn_set_choose(&admission->listed, "", 0, choice);
}

bool nvl_admission_evict(struct nvl_transport *transport, const char *newcomer, const char *shortage)
{
	struct nvl_admission *admission = &transport->admission;
	struct nvl_conn_choice choice = { 0 };

	pthread_mutex_lock(&transport->nvmf->lock);
	nvl_conn_set_choose(&admission->pending, newcomer, 0, &choice);
	choose_discovery(admission, newcomer, false, &choice);
	if (!choice.entry)
		nvl_conn_set_choose(&admission->expected, newcomer, 0, &choice);
	if (choice.entry)
		evict(choice.entry, shortage);
	pthread_mutex_unlock(&transport->nvmf->lock);
	return choice.entry;
}

unsigned nvl_admission_count_unproven(struct nvl_transport *transport)
{
	const struct nvl_admission *admission = &transport->admission;

	pthread_mutex_lock(&transport->nvmf->lock);

	unsigned count = admission->pending.count + admission->strangers.count + admission->listed.count;

	pthread_mutex_unlock(&transport->nvmf->lock);
	return count;
}

static bool is_listed_anywhere(struct nvl_nvmf *nvmf, const char *hostnqn)
{
	nvl_list_for_each(subsystem, &nvmf->subsystems, struct nvl_subsystem, link)
		if (nvl_subsystem_find_host(subsystem, hostnqn))
			return true;
	return false;
}

/* A host that allow_any_host lets in can take any name, so its address stands for it. */
static const char *owner_of(const struct nvl_qpair *qp, struct nvl_subsystem *subsystem, const char *hostnqn)
{
	return nvl_subsystem_find_host(subsystem, hostnqn) ? hostnqn : qp->peer.traddr;
}

static bool has_had_its_share(const struct nvl_conn_set *set, const char *owner, unsigned limit)
{
	unsigned left = limit > set->count ? limit - set->count : 1;

	return left <= limit / RESERVED_FRACTION && nvl_conn_set_count(set, owner) >= left;
}

static bool lacks_controllers(const struct nvl_transport *transport)
{
	return transport->controllers >= transport->opts.max_controllers;
}

/* Returns the discovery controller that would give way to a new controller, or NULL. */
static struct nvl_conn_entry *find_place(struct nvl_qpair *qp, const struct nvl_subsystem *subsystem,
					 const char *hostnqn)
{
	bool is_stranger = subsystem->is_discovery && !is_listed_anywhere(subsystem->nvmf, hostnqn);
	struct nvl_conn_choice choice = { 0 };

	choose_discovery(&qp->transport->admission, qp->peer.traddr, is_stranger, &choice);
	return choice.entry;
}

const char *nvl_admission_check(struct nvl_qpair *qp, struct nvl_subsystem *subsystem, const char *hostnqn,
				uint16_t qid)
{
	const struct nvl_transport *transport = qp->transport;
	const struct nvl_admission *admission = &transport->admission;
	const char *owner = owner_of(qp, subsystem, hostnqn);
	unsigned descriptors = nvl_load(admission->descriptors);

	nvl_assert_locked(&transport->nvmf->lock);
	if (!qid && lacks_controllers(transport) && !find_place(qp, subsystem, hostnqn))
		return no_controller_left;
	if (subsystem->is_discovery)
		return NULL;
	if (!qid && has_had_its_share(&admission->host_ctrlrs, owner, transport->opts.max_controllers))
		return "the rest of max_controllers is kept for other hosts";
	if (has_had_its_share(&admission->host_conns, owner, nvl_transport_max_connections(transport)))
		return nvl_transport_max_connections(transport) < transport->opts.max_connections
			       ? "the rest of the connections that memory allows is kept for other hosts"
			       : "the rest of max_connections is kept for other hosts";
	if (has_had_its_share(&admission->host_conns, owner, descriptors))
		return "the remaining file descriptors are kept for other hosts; raise ulimit -n";
	return NULL;
}

/* How many more the owner gets before has_had_its_share() refuses it. */
static unsigned room_for(const struct nvl_conn_set *set, const char *owner, unsigned limit)
{
	unsigned left = limit - NVL_MIN(limit, set->count), own = nvl_conn_set_count(set, owner);
	unsigned unreserved = left - NVL_MIN(left, limit / RESERVED_FRACTION);

	return NVL_MAX(unreserved, (left - NVL_MIN(left, own) + 1) / 2);
}

/* Data in a capsule cannot wait, and its queue is closed at the ceiling of the buffers. So the full queues of
 * one controller must fit into the half of that ceiling which the budget for other transfers leaves. The
 * ceilings of all reactors add up to `connection_memory`. */
static uint64_t queues_whose_capsules_fit(const struct nvl_transport *transport)
{
	const struct nvl_transport_opts *opts = &transport->opts;

	if (!opts->in_capsule_data_size)
		return UINT64_MAX;
	return nvl_load(transport->nvmf->reactors->connection_memory) / 2 / opts->max_queue_depth /
	       nvl_buf_size_for(opts->in_capsule_data_size);
}

unsigned nvl_admission_offer_queues(const struct nvl_qpair *admin)
{
	const struct nvl_transport *transport = admin->transport;
	const struct nvl_admission *admission = &transport->admission;
	unsigned connections = nvl_transport_max_connections(transport);
	/* This count is an estimate, which can fall while the host connects. */
	unsigned descriptors = (unsigned)((uint64_t)nvl_load(admission->descriptors) * 15 / 16);

	pthread_mutex_lock(&transport->nvmf->lock);

	const char *owner = owner_of(admin, admin->subsystem, admin->ctrlr->hostnqn);
	uint64_t room = room_for(&admission->host_conns, owner, NVL_MIN(connections, descriptors));

	pthread_mutex_unlock(&transport->nvmf->lock);
	room = NVL_MIN(room, queues_whose_capsules_fit(transport));
	return (unsigned)NVL_MIN(NVL_MAX(room, 1), transport->opts.max_io_qpairs_per_ctrlr);
}

static void enter_admin_queue(struct nvl_qpair *qp)
{
	struct nvl_admission *admission = &qp->transport->admission;
	const char *hostnqn = qp->ctrlr->hostnqn;

	if (lacks_controllers(qp->transport))
		evict(find_place(qp, qp->subsystem, hostnqn), no_controller_left);
	qp->transport->controllers++;
	qp->admission.counts_as_ctrlr = true;
	if (!qp->subsystem->is_discovery) {
		nvl_conn_set_add(&admission->starting, &qp->admission.standing, qp->peer.traddr);
		nvl_conn_set_add(&admission->host_ctrlrs, &qp->admission.ctrlr,
				 owner_of(qp, qp->subsystem, hostnqn));
	} else if (is_listed_anywhere(qp->transport->nvmf, hostnqn)) {
		nvl_conn_set_add(&admission->listed, &qp->admission.standing, hostnqn);
	} else {
		nvl_conn_set_add(&admission->strangers, &qp->admission.standing, qp->peer.traddr);
	}
}

void nvl_admission_enter(struct nvl_qpair *qp)
{
	nvl_assert_locked(&qp->transport->nvmf->lock);
	nvl_conn_set_remove(&qp->admission.standing);
	if (!qp->qid)
		enter_admin_queue(qp);
	/* After an upgrade, a controller's queues come back in any order. */
	if (qp->ctrlr->admin && qp->ctrlr->io_queue_count)
		nvl_conn_set_remove(&qp->ctrlr->admin->admission.standing);
	if (!qp->subsystem->is_discovery)
		nvl_conn_set_add(&qp->transport->admission.host_conns, &qp->admission.conn,
				 owner_of(qp, qp->subsystem, qp->ctrlr->hostnqn));
}

void nvl_admission_close(struct nvl_qpair *qp)
{
	bool is_discovery = qp->ctrlr && !qp->awaits_auth && qp->subsystem->is_discovery;

	pthread_mutex_lock(&qp->transport->nvmf->lock);
	stop_counting_ctrlr(qp);
	pthread_mutex_unlock(&qp->transport->nvmf->lock);
	if (qp->admission.gives_way_for)
		nvl_warn_limited("%s: closing to make room: %s, and %s", qp->name,
				 is_discovery ? "it is only for discovery"
					      : "it has not finished its Connect",
				 qp->admission.gives_way_for);
}

void nvl_admission_pin(struct nvl_qpair *qp)
{
	struct nvl_admission *admission = &qp->transport->admission;

	pthread_mutex_lock(&qp->transport->nvmf->lock);
	if (admission->pinned < NVL_MIN(PINNED_MAX, nvl_transport_spare_connections(qp->transport))) {
		qp->admission.is_pinned = true;
		nvl_count(admission->pinned, 1);
		nvl_conn_set_remove(&qp->admission.conn);
	}
	pthread_mutex_unlock(&qp->transport->nvmf->lock);
}

unsigned nvl_admission_count_open(const struct nvl_transport *transport)
{
	unsigned all = nvl_load(transport->connections), pinned = nvl_load(transport->admission.pinned);

	return all - NVL_MIN(all, pinned);
}

void nvl_admission_free(struct nvl_qpair *qp)
{
	pthread_mutex_lock(&qp->transport->nvmf->lock);
	nvl_count(qp->transport->admission.pinned, -(unsigned)qp->admission.is_pinned);
	nvl_conn_set_remove(&qp->admission.conn);
	pthread_mutex_unlock(&qp->transport->nvmf->lock);
}
