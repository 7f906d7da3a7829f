/* Making a target match a draft. */
#pragma once

#include "config/change.h"

struct nvl_apply_opts {
	bool prune;   /* also remove what the draft lacks */
	bool dry_run; /* only make the plan */
};

/* Compares the target's table with a draft that has it as its base, tries the plan on a copy, and then
 * carries it out. After a failure it undoes what it has done. `report` gets the arrays "changes" and "notes".
 */
int nvl_config_apply(struct nvl_change *change, struct nvl_config *draft, const struct nvl_apply_opts *opts,
		     struct json_object *report);

/* The rest is private to lib/config. */

enum nvl_action { NVL_ADD, NVL_UPDATE, NVL_REMOVE };

struct nvl_step {
	struct nvl_list link, in_done;
	enum nvl_action action;
	const struct nvl_object *wanted; /* in the draft; NULL for a removal */
	bool may_go_first;		 /* it adds something that no removal concerns */
	bool may_wait;			 /* it replaces an object that waits */
	const struct nvl_kind *old_kind; /* these three are for undoing the step */
	void *old_params;
	bool was_live;
	enum nvl_family family;
	char name[];
};

/* Returns NULL if there is no memory. */
struct nvl_step *nvl_step_new(enum nvl_action action, const struct nvl_object *object);

/* Appends the steps in their order. They are the caller's, even after a failure. */
int nvl_plan_make(struct nvl_change *change, struct nvl_config *draft, bool prune, struct nvl_list *steps,
		  struct json_object *report);
