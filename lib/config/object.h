/* The configuration is a table of objects. An object has a kind, its decoded parameters, a state, and links
 * to the objects that it needs.
 *
 * The table of a target also makes and destroys the live things. A draft is a table with no target: it takes
 * the same changes and checks them, and touches nothing. A target's table changes only on the control thread,
 * and other threads may read it while they hold the target's lock. */
#pragma once

#include "jsonrpc/params.h"
#include "target/target.h"

#define NVL_ID_SIZE 1024

/* Kinds of one family share their names: no two disks have one name, whatever their kinds. Objects are made
 * and saved in this order. Listeners come last, so that no host finds a subsystem without its namespaces. */
enum nvl_family {
	NVL_SETTINGS,
	NVL_KEY,
	NVL_CONTROLLER,
	NVL_CLUSTER,
	NVL_DISK,
	NVL_LIMITS,
	NVL_TRANSPORT,
	NVL_SUBSYSTEM,
	NVL_HOST,
	NVL_NAMESPACE,
	NVL_NS_HOST,
	NVL_REFERRAL,
	NVL_LISTENER,
	NVL_FAMILIES,
	NVL_LABEL = NVL_FAMILIES, /* names no object; see NVL_CARRIES */
};

/* In a family's texts, {1} to {4} stand for the parts of an ID, {p} for the parameter that named the object,
 * and {u} for its user. */
struct nvl_family_row {
	const char *name;
	const char *section;   /* of a saved configuration */
	const char *key_param; /* the parameter that is blamed for a name that is taken */
	/* An object is a part of the `parent` whose ID is the first `parent_parts` parts of its own. */
	enum nvl_family parent;
	unsigned parent_parts;
	unsigned max; /* of these objects in a parent, or in all; 0 for no limit */
	int missing_code;
	const char *missing, *duplicate, *in_use, *full;
	const char *remedy, *file_remedy; /* for a missing one: on a running target, and in a file */
};
extern const struct nvl_family_row nvl_families[NVL_FAMILIES];

/* An object's name. Its parts are separated by tabs, which no parameter can hold. */
struct nvl_id {
	enum nvl_family family;
	char text[NVL_ID_SIZE];
};

struct nvl_change;
struct nvl_object;

/* Only `family`, `size` and `key` are required. */
struct nvl_kind {
	enum nvl_family family;
	const char *method;  /* the call that makes such an object, as it is saved */
	const char *section; /* in place of its family's */
	const struct nvl_param *params;
	size_t size;
	/* Fields that `create` fills in with what it has seen of the machine. Only the state file keeps them.
	 */
	const struct nvl_param *seen;
	const char *const *mutable; /* the parameters that `update` can change */
	const void *data;

	bool at_startup; /* it can be made before the target has started */
	bool may_wait;	 /* it depends on the machine, so a failure to make it may pass */
	bool is_remote;	 /* making it may take many seconds, since it waits for another machine or a drive */
	bool is_found;	 /* no call declares it; it comes with its parent */
	bool is_permanent;   /* every target has it, and it cannot be removed */
	bool may_repeat;     /* declaring it again is no error */
	bool drains_apart;   /* it can be declared again while the old one drains */
	bool grants_access;  /* it lets a host in, so an apply that leaves it on the target says so */
	bool is_widely_used; /* replacing it would disturb objects that have not changed */

	/* These touch nothing. They report every mistake that they find, with nvl_refuse or nvl_blame. */

	/* Spells the parameters in the one usual way, and fills in those that the key needs. */
	void (*settle)(struct nvl_change *change, const struct nvl_kind *kind, void *params);
	struct nvl_id (*key)(const void *params);
	/* Calls nvl_link for all that it needs besides its parent. */
	void (*needs)(struct nvl_change *change, struct nvl_object *object);
	void (*check)(struct nvl_change *change, struct nvl_object *object);
	/* Takes over what `create` had filled in for an earlier object of that name, if that still applies.
	 */
	void (*inherit)(const struct nvl_kind *kind, void *params, const struct nvl_object *old);
	/* In place of one call with the encoded `params`, and of comparing those calls. */
	void (*save)(const struct nvl_kind *kind, const void *params, struct json_object *calls);
	bool (*is_same)(const struct nvl_kind *kind, const void *params, const void *others);
	/* Runs when its name becomes free. */
	void (*forget)(const struct nvl_object *object);
	/* Whether removing it would destroy what hosts have written. */
	bool (*holds_data)(const struct nvl_object *object);

	/* These act on the target, and return 0 or a negative errno value. */

	int (*create)(struct nvl_change *change, struct nvl_object *object);
	/* Makes a stand-in for an object that waits, so that its users need not. Returns whether it has. */
	bool (*reserve)(struct nvl_object *object);
	/* Lists the objects that a live one has brought. */
	void (*find)(struct nvl_object *object);
	int (*update)(struct nvl_object *object, const struct nvl_object *old, struct nvl_error *err);
	/* Also removes the object's live parts. It never waits for I/O: after ETIMEDOUT it is called again.
	 */
	int (*remove)(struct nvl_object *object, struct nvl_error *err);
};

enum nvl_role {
	NVL_PART_OF, /* it is removed together with the other object */
	NVL_USES,    /* the other object cannot be removed meanwhile */
	NVL_OWNS,    /* the same, and nobody else may use the other object */
	NVL_CARRIES, /* a label, such as a UUID, by which checks find the other objects that have it */
};

/* An entry of the table. It exists while an object has this name, or links to it. */
struct nvl_name {
	struct nvl_index_link by_id;
	struct nvl_object *object;
	struct nvl_list links;
	unsigned link_counts[NVL_FAMILIES]; /* by the family of the object that links here */
	unsigned references;
	struct nvl_list in_excused; /* if a draft is not to report that it is missing */
	enum nvl_family family;
	char text[];
};

struct nvl_link {
	struct nvl_object *from;
	struct nvl_name *to;
	enum nvl_role role;
	const char *param;
	struct nvl_list in_name;
	struct nvl_link *next;
};

enum nvl_object_state {
	NVL_OBJECT_NEW, /* its first call has not returned yet, so it is neither shown nor saved */
	NVL_OBJECT_LIVE,
	NVL_OBJECT_WAITING,  /* it is wanted, and cannot be made yet */
	NVL_OBJECT_DRAINING, /* it has been removed, and a disk still has I/O of it */
};

/* NVL_REBUILT is for an object that is replaced only because one that it needs is. */
enum nvl_fate { NVL_UNCHANGED, NVL_ADDED, NVL_UPDATED, NVL_REPLACED, NVL_REBUILT, NVL_PRUNED };

struct nvl_object {
	struct nvl_config *config;
	const struct nvl_kind *kind;
	struct nvl_name *name;
	struct nvl_link *links;
	void *params;
	enum nvl_object_state state;
	uint64_t serial; /* rises in the order of declaration */

	void *live;	  /* for its kind's own use */
	bool is_present;  /* it is live, or has a stand-in */
	bool is_busy;	  /* a thread is making or removing it, and lets other changes run meanwhile */
	bool is_implicit; /* every target has it, and no call has changed it */
	bool is_faulty;	  /* a check has kept it in spite of its mistakes */
	bool came_late;	  /* a retry has made it, so a script may still try to make it too */
	bool returns;	  /* it is made again once it has drained */
	const struct nvl_object *replaces; /* while it is being checked and made */
	unsigned height;		   /* of a disk in its stack */
	uint32_t next_nsid;		   /* of a subsystem: every ID below this one is taken */
	bool has_moved_nsids;		   /* of a draft's subsystem: its file alone would give other IDs */

	char *record; /* its entry in the state file, or NULL */

	/* While it waits or drains. */
	struct nvl_error *error;
	uint64_t since, due_at;
	unsigned removers; /* calls that are waiting for it to drain */

	struct nvl_list in_family, in_pending, in_queue;
	uint64_t walk;
	enum nvl_fate fate; /* while a plan is being made */
};

#define NVL_DRAINED_REMEMBERED 64U

struct nvl_config {
	struct nvl_target *target;     /* NULL in a draft */
	const struct nvl_config *base; /* the table that a draft will be applied to, or NULL */
	struct nvl_settings *settings, draft_settings; /* the first is the target's, or the second */
	struct nvl_index names;
	struct nvl_list objects[NVL_FAMILIES]; /* in the order of their declaration */
	unsigned counts[NVL_FAMILIES];
	struct nvl_list pending; /* the objects that wait or drain */
	uint64_t last_serial, last_walk;
	unsigned next_ram_disk; /* every MallocN below this N is taken */

	struct nvl_retries *retries;
	struct nvl_state_file *state; /* NULL without a state file */
	bool is_starting, is_applying;
	unsigned connection_holds;	  /* see nvl_config_hold_connections */
	enum nvl_family started_families; /* objects of later families are not tried yet */
	/* Removals that have ended after their calls gave up. Repeating such a call succeeds once. */
	struct nvl_id *drained[NVL_DRAINED_REMEMBERED];
	unsigned next_drained;

	/* In a check, a call whose name cannot be read excuses one missing object of its family. */
	unsigned excuses[NVL_FAMILIES];
	struct nvl_list excused;
	bool excuses_all;
};

/* Whether it is part of the configuration: neither on its way in, nor on its way out. */
static inline bool nvl_object_is_wanted(const struct nvl_object *object)
{
	return object->state == NVL_OBJECT_LIVE || object->state == NVL_OBJECT_WAITING || object->returns;
}

/* These return NULL without memory. `base` may be NULL. */
struct nvl_config *nvl_config_new(struct nvl_target *target);
struct nvl_config *nvl_config_new_draft(const struct nvl_config *base);
/* Frees the table, and leaves the live things to the target. The caller must not be the control thread. */
void nvl_config_free(struct nvl_config *config);

struct nvl_id nvl_id_of(enum nvl_family family, const char *format, ...) NVL_PRINTF(2);
struct nvl_id nvl_id_of_name(const struct nvl_name *name);
/* Returns false if the ID's family has no parent. */
bool nvl_id_parent(const struct nvl_id *id, struct nvl_id *parent);
/* Writes the parts of an ID with spaces between them, and returns `text`. */
const char *nvl_id_show(const char *id_text, char text[NVL_ID_SIZE]);

struct nvl_name *nvl_config_find_name(const struct nvl_config *config, const struct nvl_id *id);
struct nvl_object *nvl_config_find(const struct nvl_config *config, const struct nvl_id *id);

/* Visits every object after all that it needs. `visit` must not change the table. */
void nvl_config_walk(struct nvl_config *config, void (*visit)(struct nvl_object *object, void *arg),
		     void *arg);

/* Why it waits or drains, as a word for scripts. */
const char *nvl_object_reason(const struct nvl_object *object);

/* The first object of this family that `object` needs, or NULL. */
struct nvl_object *nvl_object_needed(const struct nvl_object *object, enum nvl_family family);
/* The first link to an object that is missing, or is not present yet; or NULL. */
const struct nvl_link *nvl_object_unmet_need(const struct nvl_object *object);
/* Another object that has this link too and takes precedence, or NULL. */
struct nvl_object *nvl_object_rival(const struct nvl_object *object, const struct nvl_id *id);
bool nvl_link_is_rival(const struct nvl_link *link, const struct nvl_object *object);

/* The rest is private to lib/config. */

/* An object with a copy of `params`. It is not in the table until it is bound. NULL without memory. */
struct nvl_object *nvl_object_new(struct nvl_config *config, const struct nvl_kind *kind, const void *params);
/* Gives the object its name. An object that had the name is freed, and passes on its place and its record. */
void nvl_object_bind(struct nvl_object *object);
void nvl_object_free(struct nvl_object *object);
bool nvl_object_add_link(struct nvl_object *object, enum nvl_role role, const char *param,
			 const struct nvl_id *id);
void nvl_links_free(struct nvl_link *links);
/* Keeps a name in the table without an object or a link, marked as excused. */
void nvl_config_excuse(struct nvl_config *config, const struct nvl_id *id);
