/* The simulator's scenario for logical volumes: what its files share. */
#pragma once

#include "../../../app/check/store.h"
#include "../crash.h"
#include "../load.h"
#include "../machine.h"
#include "../random.h"
#include "../trace.h"
#include "lvol/lvol.h"

#include <setjmp.h>

#define VOLUMES SIM_LOADED_MAX
#define NO_PARENT VOLUMES
#define EXTERNAL_PARENT (VOLUMES + 1)
#define STORE_TIMEOUT (500 * MSEC)

/* The model. */

struct volume {
	bool exists, is_thin, is_read_only, is_snapshot;
	unsigned contents; /* its place in model.contents */
	unsigned parent;
	uint32_t clusters; /* within the window */
	char name[16];
	struct nvl_uuid uuid; /* null until it is known */
};

struct catalog {
	bool exists;
	char name[16];
	struct volume volumes[VOLUMES];
};

struct model {
	/* While a change runs, and after one has failed, a crash may leave either catalog. */
	struct catalog now, next;
	bool is_changing;
	bool may_be_absent; /* one store is being written over another */
	struct sim_contents contents[VOLUMES + 1];
};
extern struct model model;

/* The machine and the process. */

struct shape {
	uint32_t block_size, page_size, cluster_size, blocks_per_cluster;
	uint32_t clusters_max; /* of a volume, within the window */
	/* Each volume starts with this many clusters that hosts never write, so that the others lie where two
	 * pages of the engine's table meet. */
	uint32_t window;
	uint32_t external_clusters;
	uint64_t journal_max;
};
extern struct shape shape;

struct handle {
	struct nvl_lvol *volume;
	struct nvl_bdev *bdev;
	uint32_t thick_since; /* a moment */
	/* Hosts may be refused for these reasons. */
	bool is_shrinking, is_turning_read_only;
};

struct process {
	struct nvl_reactors reactors;
	struct nvl_lvs *store;
	struct handle handles[VOLUMES];
	enum sim_event activity; /* the event for a crash now */
	uint32_t troubled_until; /* a moment, or SIM_ONGOING; a failure of what began before has a cause */
	bool has_lost_cache, has_lacked_heap, must_not_write;
	jmp_buf gives_up; /* for a store that has to be opened again */
	unsigned names;
};
extern struct process process;

extern struct sim_volatile_disk base_disk, external_disk, copy_disk;

/* For the simulator's own allocations. */
#define with_enough_heap(statement)                                                                          \
	({                                                                                                   \
		unsigned heap_odds = sim_memory.heap_failure_odds;                                           \
		sim_memory.heap_failure_odds = 0;                                                            \
		statement;                                                                                   \
		sim_memory.heap_failure_odds = heap_odds;                                                    \
	})

static inline uint64_t size_of(uint32_t clusters)
{
	return (uint64_t)(shape.window + clusters) * shape.cluster_size;
}

static inline uint32_t blocks_of(const struct volume *volume)
{
	return volume->clusters * shape.blocks_per_cluster;
}

static inline bool is_troubled(void)
{
	return process.troubled_until == SIM_ONGOING;
}

/* steps.c: when to crash. */
void plan_crash(bool is_last_life);
void begin_activity(enum sim_event activity);
void watch_step(struct sim_volatile_disk *disk, const struct nvl_bdev_io *io);

/* process.c: the store's life. */
void start_process(void);
void stop_process(void);
void open_store(void);
void create_store(void);
void close_store(bool destroys);
void abandon_store(void);
void settle_store(void);
void expose_volumes(void);
void hide_volume(unsigned slot);
void cause_trouble(void);
void end_trouble(void);
struct nvl_lvs_opts store_opts(void);

/* changes.c */
void change_something(void);
void begin_change(enum sim_event activity, unsigned favourite);
bool end_change(int rc, const struct nvl_error *err, int excused);
void new_name(char *name);
bool pick_volume(bool (*fits)(const struct volume *volume), unsigned *slot);
bool is_read_only(const struct volume *volume);
void delete_volume(unsigned slot);

/* readers.c: the calls that only read volumes. */
void list_differences(void);
void copy_shallowly(void);

/* image.c: what nvlane-check sees. */
struct image {
	const struct sim_media *media;
	struct check_disk disk;
	struct check_result result;
	struct check_store store;
};

void load_image(struct image *image, const struct sim_media *media);
void load_whole_image(struct image *image);
const struct check_layer *layer_of(const struct image *image, const struct volume *volume);
uint64_t value_in(const struct image *image, const struct check_layer *layer, uint32_t block);

/* Ends the run unless the image fits one of the model's catalogs, which it returns. */
const struct catalog *judge_image(const struct image *image, bool after_power_cut, const char *when);

/* Makes the model hold exactly what the disk does: for all volumes, or for some that have become read-only.
 */
void adopt_disk(void);
void adopt_volumes(const unsigned *slots, unsigned count);

/* audit.c */
void judge_failure(unsigned slot, const struct nvl_bdev_io *io, uint32_t begun);
void audit_catalog(void);
void audit_data(void);
void come_to_rest(void);
void damage_metadata(void);
