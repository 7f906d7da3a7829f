/* The state file on disk. It is a stored format; see docs/state-file.md.
 *
 * It is one JSON document with an entry on each line. A change appends entries, and then writes the new
 * length and checksum into the first line, which commits them. So a change costs the same however large the
 * file is, and whatever a crash leaves beyond the committed length does not count. */
#pragma once

#include "handover/record.h"
#include "jsonrpc/build.h"
#include "util/error.h"

#include <limits.h>
#include <stdio.h>

#define NVL_CONFIG_FILE_MAX (64 * MIB)

/* Entries, each with a comma and a newline before it. A zeroed one is empty. */
struct nvl_state_text {
	FILE *stream;
	char *bytes;
	size_t len, count;
	bool is_incomplete; /* memory was short */
};

struct nvl_state_file {
	char path[PATH_MAX], lock_path[PATH_MAX + 8], draft_path[PATH_MAX + 8];
	int lock_fd;
	int fd;		/* -1 until this process has written the whole file, and after a failure to append */
	bool is_paused; /* the table holds only a part of what the file should */
	size_t length, reserved;       /* the committed bytes, and those that have room on the disk */
	uint32_t checksum;	       /* of the committed bytes after the first line */
	size_t entries, stale;	       /* stale entries are those that a later one replaces or removes */
	struct nvl_state_text changes; /* not yet in the file */
	/* After an upgrade: the configuration that the previous program has saved, as nvl_record_all gives
	 * it, until the start ends; and then whether the table still has just that. */
	char *inherited;
	bool is_current;
	size_t inherited_stale;
};

/* Takes the file's lock, and starts paused. It reads nothing. */
int nvl_state_file_open(const char *path, struct nvl_state_file **out, struct nvl_error *err);
void nvl_state_file_close(struct nvl_state_file *file);

/* For an upgrade, in which the lock is never let go. Inheriting stands in for nvl_state_file_open. */
void nvl_state_file_save(const struct nvl_state_file *file, struct nvl_writer *writer);
int nvl_state_file_inherit(struct nvl_reader saved, const char *state, struct nvl_state_file **out,
			   struct nvl_error *err);
/* If the file is known to say what `state` does, drops the unwritten changes and returns true. */
bool nvl_state_file_adopt(struct nvl_state_file *file, const char *state);

/* Reading takes two steps. nvl_state_text_trim cuts the text off at its committed length, and returns whether
 * the checksum is right. Once the text has parsed, nvl_state_text_check checks its format and version, and
 * takes that result as `is_verified`. */
bool nvl_state_text_trim(const char *path, char *text, size_t *len);
int nvl_state_text_check(struct json_object *root, const char *text, size_t len, bool is_verified,
			 struct nvl_error *err);

/* Completes the error about a text that has not parsed. */
void nvl_state_text_explain_damage(struct nvl_error *err);

/* `entry` is NULL if there was no memory for it. */
void nvl_state_text_add(struct nvl_state_text *text, const char *entry);
/* Returns a whole state file with these entries, for the caller to free, or NULL without memory. It frees
 * `text`. */
char *nvl_state_text_finish(struct nvl_state_text *text);
/* Adds an entry to the changes that are not yet written. `stale` is the number of entries that become stale
 * by it. */
void nvl_state_file_add(struct nvl_state_file *file, const char *entry, unsigned stale);

bool nvl_state_file_has_changes(const struct nvl_state_file *file);
bool nvl_state_file_should_shrink(const struct nvl_state_file *file);

/* These block. nvl_state_file_rewrite replaces the whole file by `text` atomically, discards the unwritten
 * changes, which `text` includes, and frees `text`. */
bool nvl_state_file_can_append(struct nvl_state_file *file);
int nvl_state_file_reserve(struct nvl_state_file *file, struct nvl_error *err);
int nvl_state_file_append(struct nvl_state_file *file, struct nvl_error *err);
int nvl_state_file_rewrite(struct nvl_state_file *file, struct nvl_state_text *text, struct nvl_error *err);
