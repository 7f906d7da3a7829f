/* Creates and frees range tables, and lets the tables of disks that have the same blocks share one order. */
#include "bdev/range_order.h"

#include <stdlib.h>

/* The tables of all `shared` disks. The lock is taken before an order's mutex. */
static struct nvl_list shared_tables = { &shared_tables, &shared_tables };
static pthread_mutex_t shared_lock = PTHREAD_MUTEX_INITIALIZER;

void nvl_range_order_put(struct nvl_range_order *order)
{
	bool was_last = !--order->references;

	pthread_mutex_unlock(&order->mutex);
	if (was_last)
		free(order);
}

static void join(struct nvl_range_table *table, struct nvl_range_order *order)
{
	pthread_mutex_lock(&order->mutex);
	table->order = order;
	for (unsigned i = 0; i < table->bdev->reactors->count; i++)
		table->shards[i].order = order;
	nvl_list_append(&order->tables, &table->link);
	order->references++;
	pthread_mutex_unlock(&order->mutex);
}

static void leave(struct nvl_range_table *table)
{
	pthread_mutex_lock(&table->order->mutex);
	nvl_list_remove(&table->link);
	nvl_range_order_put(table->order);
}

struct nvl_range_table *nvl_range_table_create(struct nvl_bdev *bdev)
{
	const struct nvl_reactors *reactors = bdev->reactors;
	struct nvl_range_table *table =
		nvl_alloc_lines(sizeof(*table) + reactors->count * sizeof(*table->shards));
	struct nvl_range_order *order = table ? nvl_alloc_lines(sizeof(*order)) : NULL;

	if (!order) {
		free(table);
		return NULL;
	}
	order->review_period = NVL_RANGE_REVIEW_PERIOD;
	pthread_mutex_init(&order->mutex, NULL);
	nvl_list_init(&order->tables);
	table->bdev = bdev;
	for (unsigned i = 0; i < reactors->count; i++) {
		struct nvl_range_shard *shard = &table->shards[i];

		nvl_list_init(&shard->writes);
		shard->reactor = reactors->at[i];
		shard->table = table;
		shard->review.fire = nvl_range_review_is_due;
		shard->catch_all.end = NVL_RANGE_DISK_END;
	}
	join(table, order);
	return table;
}

/* A disk that passes its I/O down unchanged has the blocks of the disk below it. */
static const char *identity_of_blocks(const struct nvl_bdev *bdev)
{
	while (bdev->driver->passes_flags_down)
		bdev = nvl_bdev_lower(bdev, 0);
	return bdev->opts.identity;
}

void nvl_range_table_share(struct nvl_range_table *table)
{
	const char *identity = identity_of_blocks(table->bdev);

	if (!*identity)
		return;
	pthread_mutex_lock(&shared_lock);
	nvl_list_for_each(other, &shared_tables, struct nvl_range_table, shared_link) {
		if (other->bdev->reactors == table->bdev->reactors &&
		    !strcmp(identity_of_blocks(other->bdev), identity)) {
			leave(table);
			join(table, other->order);
			break;
		}
	}
	nvl_list_append(&shared_tables, &table->shared_link);
	pthread_mutex_unlock(&shared_lock);
}

void nvl_range_table_free(struct nvl_range_table *table)
{
	if (!table)
		return;
	pthread_mutex_lock(&shared_lock);
	nvl_list_remove(&table->shared_link);
	pthread_mutex_unlock(&shared_lock);
	leave(table);
	free(table);
}
