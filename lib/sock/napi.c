#include "sock/napi.h"

#include "sock/napi_netlink.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>

/* No setting has an effect without both deferral settings, so these stand in for any that nobody has set. A
 * packet for a reactor that has just gone to sleep then waits at most 50 us, and the interrupt is back after
 * 500 us of silence. */
static const struct nvl_napi_values fallback = {
	{ [NVL_NAPI_DEFER_HARD_IRQS] = 10, [NVL_NAPI_GRO_FLUSH_TIMEOUT] = 50 * USEC }
};

struct nvl_napi {
	struct nvl_napi_table *table;
	uint32_t id;
	unsigned traits; /* any thread may read it */

	/* The table's lock guards these. */
	struct nvl_list link, job;
	unsigned holders;
	bool is_queued;
	struct nvl_napi_values wanted; /* 0 for a setting that was not asked for */

	/* Only the worker uses these. */
	bool has_tried, is_changed, is_unsupported;
	struct nvl_napi_values original, applied;
};

static void warn_not_set(const struct nvl_napi *napi, int rc)
{
	nvl_warn_limited(
		"napi_defer_hard_irqs, gro_flush_timeout and irq_suspend_timeout have no effect on the "
		"NIC queue with NAPI ID %u: %s",
		napi->id,
		rc == -EOPNOTSUPP ? "they need Linux 6.13; adq.py sets the first two for a whole NIC"
		: rc == -EPERM	  ? "they need CAP_NET_ADMIN"
		: rc == -ENOENT	  ? "it is not in this network namespace"
				  : strerrordesc_np(-rc));
}

/* Updates `current` if it succeeds. */
static int apply(struct nvl_napi *napi, const struct nvl_napi_values *wanted, struct nvl_napi_values *current)
{
	napi->original = *current;
	for (unsigned i = 0; i < NVL_NAPI_SETTINGS; i++)
		napi->applied.of[i] = wanted->of[i] ?: current->of[i] ?: fallback.of[i];

	int rc = nvl_napi_set(napi->id, &napi->applied);

	napi->is_changed = !rc;
	if (!rc)
		*current = napi->applied;
	return rc;
}

static void follow(struct nvl_napi *napi, const struct nvl_napi_values *wanted)
{
	struct nvl_napi_values current = { 0 };
	bool is_threaded = false, suspends = true;
	int rc = napi->is_unsupported ? -EOPNOTSUPP : nvl_napi_get(napi->id, &current, &is_threaded);

	napi->is_unsupported = rc == -EOPNOTSUPP;
	/* The settings are applied once, so that a later change by the administrator holds. */
	if (!napi->has_tried && !nvl_all_zero(wanted, sizeof(*wanted))) {
		napi->has_tried = true;
		rc = rc ?: apply(napi, wanted, &current);
		if (rc)
			warn_not_set(napi, rc);
	}
	for (unsigned i = 0; i < NVL_NAPI_SETTINGS; i++)
		suspends &= current.of[i] > 0;
	nvl_store(napi->traits, (suspends ? NVL_NAPI_SUSPENDS : 0U) | (is_threaded ? NVL_NAPI_THREADED : 0U));
}

/* A setting that somebody else has changed meanwhile keeps their value. */
static void put_back(struct nvl_napi *napi)
{
	struct nvl_napi_values values = napi->applied; /* the kernel shows none while the link is down */
	bool was_changed = napi->is_changed;

	napi->has_tried = napi->is_changed = false;
	nvl_store(napi->traits, 0U);
	if (!was_changed)
		return;
	nvl_napi_get(napi->id, &values, &(bool){ false });
	for (unsigned i = 0; i < NVL_NAPI_SETTINGS; i++)
		if (values.of[i] == napi->applied.of[i])
			values.of[i] = napi->original.of[i];

	int rc = nvl_napi_set(napi->id, &values);

	if (rc && rc != -ENOENT)
		nvl_warn_limited(
			"cannot put back the interrupt settings of the NIC queue with NAPI ID %u: %s",
			napi->id, strerrordesc_np(-rc));
}

static void run_job(struct nvl_list *job)
{
	struct nvl_napi *napi = nvl_container_of(job, struct nvl_napi, job);
	struct nvl_napi_table *table = napi->table;

	pthread_mutex_lock(&table->lock);
	napi->is_queued = false;

	struct nvl_napi_values wanted = napi->wanted;
	bool is_held = napi->holders;

	pthread_mutex_unlock(&table->lock);
	if (is_held) {
		follow(napi, &wanted);
		return;
	}
	put_back(napi);
	pthread_mutex_lock(&table->lock);
	if (!napi->holders && !napi->is_queued) {
		nvl_list_remove(&napi->link);
		free(napi);
	}
	pthread_mutex_unlock(&table->lock);
}

void nvl_napi_table_init(struct nvl_napi_table *table)
{
	pthread_mutex_init(&table->lock, NULL);
	nvl_list_init(&table->entries);
	nvl_workers_init(&table->workers, "nvl-napi", 1, run_job);
}

/* `is_queued` keeps the worker from freeing the entry between the unlock and the job. */
static void queue_job_and_unlock(struct nvl_napi *napi)
{
	struct nvl_napi_table *table = napi->table;
	bool was_queued = napi->is_queued;

	nvl_assert_locked(&table->lock);
	napi->is_queued = true;
	pthread_mutex_unlock(&table->lock);
	if (!was_queued && !nvl_workers_submit(&table->workers, &napi->job))
		nvl_workers_enqueue(&table->workers, &napi->job); /* it runs when a thread can be started */
}

static struct nvl_napi *find_or_add(struct nvl_napi_table *table, uint32_t napi_id)
{
	nvl_list_for_each(known, &table->entries, struct nvl_napi, link)
		if (known->id == napi_id)
			return known;

	struct nvl_napi *napi = malloc(sizeof(*napi));

	if (!napi)
		return NULL;
	*napi = (struct nvl_napi){ .table = table, .id = napi_id };
	nvl_list_append(&table->entries, &napi->link);
	return napi;
}

struct nvl_napi *nvl_napi_hold(struct nvl_napi_table *table, uint32_t napi_id,
			       const struct nvl_sock_opts *opts)
{
	pthread_mutex_lock(&table->lock);

	struct nvl_napi *napi = find_or_add(table, napi_id);

	if (!napi) {
		pthread_mutex_unlock(&table->lock);
		return NULL;
	}
	if (!napi->holders++ || nvl_sock_sets_nic_queues(opts))
		napi->wanted =
			(struct nvl_napi_values){ { opts->napi_defer_hard_irqs, opts->gro_flush_timeout,
						    opts->irq_suspend_timeout } };
	queue_job_and_unlock(napi);
	return napi;
}

void nvl_napi_release(struct nvl_napi *napi)
{
	pthread_mutex_lock(&napi->table->lock);
	napi->holders--;
	queue_job_and_unlock(napi);
}

void nvl_napi_refresh(struct nvl_napi *napi)
{
	pthread_mutex_lock(&napi->table->lock);
	queue_job_and_unlock(napi);
}

unsigned nvl_napi_traits(const struct nvl_napi *napi)
{
	return nvl_load(napi->traits);
}

static bool is_empty(struct nvl_napi_table *table)
{
	pthread_mutex_lock(&table->lock);

	bool has_none = nvl_list_empty(&table->entries);

	pthread_mutex_unlock(&table->lock);
	return has_none;
}

bool nvl_napi_table_await_empty(struct nvl_napi_table *table, uint64_t timeout)
{
	return nvl_wait_until(is_empty(table), timeout);
}

void nvl_napi_table_destroy(struct nvl_napi_table *table)
{
	nvl_workers_stop(&table->workers);
	/* Entries are left if the worker never got a thread, or if sockets were abandoned. */
	nvl_list_drain(napi, &table->entries, struct nvl_napi, link) {
		put_back(napi);
		if (!napi->holders)
			free(napi);
	}
}
