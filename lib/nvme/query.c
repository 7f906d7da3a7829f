#include "nvme/events.h"

#include "env/memory.h"
#include "util/clock.h"

/* A PCIe drive raises no interrupt, so its answer is looked for at growing intervals. */
#define POLL_MIN (200 * USEC)
#define POLL_MAX (250 * MSEC)

void nvl_nvme_init_queries(struct nvl_nvme_queries *queries)
{
	pthread_mutex_init(&queries->lock, NULL);
	nvl_list_init(&queries->waiting);
}

static void append(struct nvl_nvme_queries *queries, struct nvl_nvme_query *query)
{
	nvl_list_append(&queries->waiting, &query->link);
	queries->waiting_count++;
}

/* The monitor is woken under the lock, because its descriptor is closed right after the queries. */
uint16_t nvl_nvme_submit_query(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_query *query)
{
	struct nvl_nvme_queries *queries = &ctrlr->queries;

	if (!query->len || query->len > ctrlr->id.max_transfer)
		return NVL_SC_INVALID_FIELD | NVL_SC_DNR;
	pthread_mutex_lock(&queries->lock);

	bool is_accepted = queries->is_open && queries->waiting_count < NVL_NVME_QUERIES_MAX &&
			   nvl_load(ctrlr->state) == NVL_NVME_ENABLED;

	if (is_accepted) {
		append(queries, query);
		nvl_nvme_wake_monitor(ctrlr);
	}
	pthread_mutex_unlock(&queries->lock);
	return is_accepted ? NVL_SC_SUCCESS : NVL_SC_INTERRUPTED;
}

void nvl_nvme_add_query(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_query *query)
{
	pthread_mutex_lock(&ctrlr->queries.lock);
	append(&ctrlr->queries, query);
	pthread_mutex_unlock(&ctrlr->queries.lock);
}

static void end(struct nvl_nvme_query *query, uint16_t status)
{
	query->status = status;
	query->done(query);
}

static void end_running(struct nvl_nvme_queries *queries, uint16_t status)
{
	struct nvl_nvme_query *query = queries->running;

	nvl_assert(!query || queries->buffer);
	queries->running = NULL;
	if (query && !status)
		memcpy(query->data, queries->buffer, query->len);
	if (query)
		end(query, status);
}

static void end_command(struct nvl_nvme_queries *queries, uint16_t status)
{
	end_running(queries, status);
	nvl_dma_free(queries->buffer, queries->buffer_size);
	queries->buffer = NULL;
	queries->is_answered = false;
}

void nvl_nvme_drop_running_query(struct nvl_nvme_ctrlr *ctrlr)
{
	end_command(&ctrlr->queries, NVL_SC_INTERRUPTED);
}

static void end_due_by(struct nvl_nvme_queries *queries, uint64_t time)
{
	struct nvl_list overdue;

	nvl_list_init(&overdue);
	pthread_mutex_lock(&queries->lock);
	nvl_list_for_each(query, &queries->waiting, struct nvl_nvme_query, link) {
		if (query->deadline > time)
			continue;
		nvl_list_remove(&query->link);
		nvl_list_append(&overdue, &query->link);
		queries->waiting_count--;
	}
	pthread_mutex_unlock(&queries->lock);
	if (queries->running && queries->running->deadline <= time)
		end_running(queries, NVL_SC_INTERRUPTED);
	nvl_list_drain(query, &overdue, struct nvl_nvme_query, link)
		end(query, NVL_SC_INTERRUPTED);
}

void nvl_nvme_expire_queries(struct nvl_nvme_ctrlr *ctrlr)
{
	end_due_by(&ctrlr->queries, ctrlr->state == NVL_NVME_ENABLED ? nvl_clock_now() : NVL_NVME_NEVER);
}

void nvl_nvme_open_queries(struct nvl_nvme_ctrlr *ctrlr, bool is_open)
{
	pthread_mutex_lock(&ctrlr->queries.lock);
	ctrlr->queries.is_open = is_open;
	pthread_mutex_unlock(&ctrlr->queries.lock);
	if (!is_open)
		end_due_by(&ctrlr->queries, NVL_NVME_NEVER);
}

/* Another thread may have read the answer while it waited for its own. */
void nvl_nvme_note_query_answer(struct nvl_nvme_ctrlr *ctrlr, uint16_t status)
{
	ctrlr->queries.is_answered = ctrlr->queries.buffer != NULL;
	ctrlr->queries.status = status;
	nvl_nvme_wake_monitor(ctrlr);
}

static struct nvl_nvme_query *take_next(struct nvl_nvme_queries *queries)
{
	pthread_mutex_lock(&queries->lock);

	struct nvl_nvme_query *query = nvl_list_first(&queries->waiting, struct nvl_nvme_query, link);

	if (query) {
		nvl_list_remove(&query->link);
		queries->waiting_count--;
	}
	pthread_mutex_unlock(&queries->lock);
	return query;
}

void nvl_nvme_pass_queries_on(struct nvl_nvme_ctrlr *head, struct nvl_nvme_ctrlr *path)
{
	for (struct nvl_nvme_query *query; (query = take_next(&head->queries));) {
		uint16_t status = path ? nvl_nvme_submit_query(path, query) : NVL_SC_INTERRUPTED;

		if (status)
			end(query, status);
	}
}

/* The buffer is zeroed, since a controller may fill less of it than was asked for. */
static void send_query(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_query *query)
{
	struct nvl_nvme_queries *queries = &ctrlr->queries;

	for (queries->buffer_size = NVL_NVME_PAGE; queries->buffer_size < query->len;)
		queries->buffer_size *= 2;
	queries->buffer = nvl_dma_alloc(queries->buffer_size, ctrlr->node);
	if (!queries->buffer) {
		end(query, NVL_SC_INTERRUPTED);
		return;
	}
	memset(queries->buffer, 0, query->len);
	queries->running = query;
	queries->sent_at = nvl_clock_now();
	query->sqe.cid = NVL_NVME_QUERY_CID;
	ctrlr->transport->submit(ctrlr->admin, &query->sqe, queries->buffer, query->len);
	ctrlr->transport->ring(ctrlr->admin);
	nvl_nvme_poll_admin(ctrlr);
}

/* It sends at most one command, so that a stream of queries cannot keep the monitor from its other work. */
uint64_t nvl_nvme_run_queries(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_queries *queries = &ctrlr->queries;
	bool is_enabled = ctrlr->state == NVL_NVME_ENABLED;

	if (is_enabled && queries->buffer)
		nvl_nvme_poll_admin(ctrlr);
	if (is_enabled && queries->is_answered)
		end_command(queries, queries->status);
	nvl_nvme_expire_queries(ctrlr);
	if (!is_enabled)
		return NVL_NVME_NEVER;
	if (!queries->buffer) {
		struct nvl_nvme_query *query = take_next(queries);

		if (!query)
			return NVL_NVME_NEVER;
		send_query(ctrlr, query);
	}

	uint64_t now = nvl_clock_now(), age = now - queries->sent_at;

	return now + NVL_MIN(NVL_MAX(age / 2, POLL_MIN), POLL_MAX);
}
