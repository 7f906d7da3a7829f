/* What loading a configuration file and checking one share. Private to lib/rpc. */
#pragma once

#include "rpc/method.h"

/* In every name and value that a check makes up. A failure that mentions one follows from an earlier one. */
#define NVL_STAND_IN "nvlane-stand-in-"

enum nvl_pass { NVL_PASS_SHAPE, NVL_PASS_STARTUP, NVL_PASS_RUNTIME, NVL_PASS_LISTENERS };

struct nvl_check {
	struct nvl_mistake *mistakes;
	unsigned count;
	bool overflowed, out_of_memory;
	unsigned stand_ins;
	struct json_object *missed; /* its keys are the disks and subsystems that were needed too early */
	/* Made by faulty calls under names that cannot be known. Each excuses one that is missing. */
	unsigned nameless_disks, nameless_subsystems, nameless_transports;
	bool skipped_section; /* that excuses all */
};

struct nvl_config_file {
	char path[PATH_MAX];
	char *text;
	size_t len;
	struct json_object *root;
	bool ignore_errors;
	struct nvl_check *check; /* NULL when it is loaded */
	bool is_state;		 /* only when it is checked */
};

/* Where a walk is: enough to find the line again. */
struct nvl_walk {
	struct nvl_rpc *rpc;
	struct nvl_config_file *file;
	enum nvl_pass pass;
	size_t section, entry, in_batch;
	struct nvl_error *err;
};

int nvl_config_walk(struct nvl_rpc *rpc, enum nvl_pass pass, struct nvl_error *err);
enum nvl_pass nvl_config_pass_of(const struct nvl_method *method);

/* The offset in the text of the entry's value at `key`, followed along `keys` as far as they lead. */
size_t nvl_config_offset(const struct nvl_walk *walk, const char *key, const char *const *keys);

/* The method that a mistyped name is closest to, or NULL. */
const struct nvl_method *nvl_method_guess(const char *name);

void nvl_check_note(const struct nvl_config_file *file, size_t at, const char *mistake);

/* Makes the entry's call if this is its pass, and notes all that is wrong with it. */
void nvl_check_call(struct nvl_walk *walk, struct json_object *entry);
