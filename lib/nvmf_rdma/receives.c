/* The buffers of a receive queue. A command takes over the buffer that holds its data, and the receive is
 * posted again with a new buffer. So nothing is copied, and a slow disk or host cannot use up a shared
 * receive queue. */
#include "nvmf_rdma/conn.h"

#include "util/log.h"

#include <stdlib.h>

#define PAGE_SIZE (1U << NVL_BUF_MIN_SHIFT)
#define COMMANDS_A_PAGE (PAGE_SIZE / (unsigned)sizeof(struct nvl_sqe))
#define RETRY_PERIOD (100 * MSEC)

static struct nvl_buf *get_buffer(struct nvl_rdma_group *group, size_t size)
{
	struct nvl_buf *buf = nvl_buf_get(&group->reactor->pool, size);

	nvl_count(group->reactor->pool.awaiting_input, buf != NULL);
	return buf;
}

static void put_buffer(struct nvl_rdma_group *group, struct nvl_buf *buf)
{
	if (!buf)
		return;
	nvl_count(group->reactor->pool.awaiting_input, -1);
	nvl_buf_put(&group->reactor->pool, buf);
}

static int point_at(struct ibv_sge *part, struct nvl_rdma_keys *keys, const void *data, uint32_t len,
		    struct nvl_error *err)
{
	const struct nvl_rdma_key *key = nvl_rdma_key_of(keys, data, len, err);

	if (unlikely(!key))
		return -err->code;
	*part = (struct ibv_sge){ (uintptr_t)data, len, key->local };
	return 0;
}

static int describe(struct nvl_rdma_receive *receive, struct ibv_sge parts[2], struct nvl_error *err)
{
	struct nvl_rdma_group *group = receive->set->group;

	if (!receive->data)
		receive->data = get_buffer(group, group->capsule_data);
	if (unlikely(!receive->data))
		return nvl_fail_no_memory(err);

	int rc = point_at(&parts[0], receive->set->keys, receive->sqe, sizeof(*receive->sqe), err);

	return rc ? rc
		  : point_at(&parts[1], receive->set->keys, receive->data->data, group->capsule_data, err);
}

/* Posts up to one batch of receives. Those that could not be posted stay on the `due` list. */
static int post_batch(struct nvl_rdma_receives *set, struct nvl_error *err)
{
	struct nvl_rdma_group *group = set->group;
	struct ibv_recv_wr work[NVL_RDMA_BATCH_MAX], *refused = work;
	struct ibv_sge parts[NVL_RDMA_BATCH_MAX][2];
	unsigned count = 0;
	int rc = 0;

	for (struct nvl_rdma_receive *receive = set->due; receive && count < NVL_RDMA_BATCH_MAX;
	     receive = receive->next_due, count++) {
		rc = describe(receive, parts[count], err);
		if (unlikely(rc))
			break;
		work[count] = (struct ibv_recv_wr){ (uintptr_t)receive, &work[count + 1], parts[count], 2 };
	}
	if (unlikely(!count))
		return rc;
	work[count - 1].next = NULL;

	int error = set->qp ? ibv_post_recv(set->qp, work, &refused)
			    : ibv_post_srq_recv(group->srq, work, &refused);

	if (unlikely(error)) {
		count = (unsigned)(refused - work);
		rc = nvl_fail(err, abs(error), "cannot post receives on %s: %m", group->keys.domain->name);
	}
	nvl_count(group->counts.receive_calls, 1);
	nvl_count(group->counts.receives, count);
	while (count--)
		set->due = set->due->next_due;
	return rc;
}

static int post_due(struct nvl_rdma_receives *set, struct nvl_error *err)
{
	int rc = 0;

	while (set->due && !rc)
		rc = post_batch(set, err);
	return rc;
}

void nvl_rdma_receives_post(struct nvl_rdma_receives *set)
{
	struct nvl_error err;

	if (likely(!post_due(set, &err)))
		return;
	nvl_warn_limited("%s", err.message);
	nvl_after(set->group->reactor, &set->retry, RETRY_PERIOD);
}

static void post_again(struct nvl_task *task)
{
	nvl_rdma_receives_post(nvl_container_of(task, struct nvl_rdma_receives, post));
}

static void retry(struct nvl_timer *timer)
{
	nvl_rdma_receives_post(nvl_container_of(timer, struct nvl_rdma_receives, retry));
}

void nvl_rdma_receive_again(struct nvl_rdma_receive *receive)
{
	struct nvl_rdma_receives *set = receive->set;

	receive->next_due = set->due;
	set->due = receive;
	nvl_defer(set->group->reactor, &set->post);
}

struct nvl_buf *nvl_rdma_receive_take_data(struct nvl_rdma_receive *receive)
{
	struct nvl_buf *buf = receive->data;

	nvl_count(receive->set->group->reactor->pool.awaiting_input, -1);
	receive->data = NULL;
	return buf;
}

int nvl_rdma_receives_start(struct nvl_rdma_receives *set, struct nvl_rdma_group *group,
			    struct nvl_rdma_conn *conn, unsigned count, struct nvl_error *err)
{
	*set = (struct nvl_rdma_receives){ .group = group,
					   .qp = conn ? conn->verbs : NULL,
					   .keys = conn ? conn->keys : &group->keys,
					   .at = calloc(count, sizeof(*set->at)),
					   .pages = calloc(count / COMMANDS_A_PAGE + 1,
							   sizeof(struct nvl_buf *)),
					   .post.run = post_again,
					   .retry.fire = retry };
	if (!set->at || !set->pages)
		return nvl_fail_no_memory(err);
	for (; set->count < count; set->count++) {
		struct nvl_buf **page = &set->pages[set->count / COMMANDS_A_PAGE];

		if (!*page)
			*page = get_buffer(group, PAGE_SIZE);
		if (!*page)
			return nvl_fail_no_memory(err);
		set->at[set->count] = (struct nvl_rdma_receive){ .sqe = (struct nvl_sqe *)(*page)->data +
									set->count % COMMANDS_A_PAGE,
								 .set = set,
								 .next_due = set->due };
		set->due = &set->at[set->count];
	}
	return post_due(set, err);
}

void nvl_rdma_receives_stop(struct nvl_rdma_receives *set)
{
	if (!set->group)
		return;
	nvl_list_remove(&set->post.link);
	nvl_timer_cancel(&set->group->reactor->timers, &set->retry);
}

void nvl_rdma_receives_free(struct nvl_rdma_receives *set)
{
	for (unsigned i = 0; i < set->count; i++) {
		put_buffer(set->group, set->at[i].data);
		if (i % COMMANDS_A_PAGE == 0)
			put_buffer(set->group, set->pages[i / COMMANDS_A_PAGE]);
	}
	free(set->at);
	free(set->pages);
}
