/* The record that one program leaves to the next in an upgrade. docs/handover-format.md has its format.
 *
 * A record is a tree, like a JSON document: objects have named members, and lists have unnamed ones. It is
 * binary, so that it is written in one pass and read in place, by any number of threads.
 *
 * Later releases must read what this one writes, and this one what they write. So a record holds facts of the
 * protocols, never an internal struct or the value of an internal enum. A reader ignores members that it does
 * not know, and an absent member reads as 0, false or empty. */
#pragma once

#include "util/error.h"

/* It rises only for a change that an older program must not ignore. */
#define NVL_HANDOVER_VERSION 1U
#define NVL_HANDOVER_OLDEST_VERSION 1U
#define NVL_RECORD_DEPTH_MAX 16U

/* Writing, on one thread. `name` is NULL in a list. No call fails: the first failure, such as a lack of
 * memory, is reported by nvl_writer_finish, and calls the upgrade off. */
struct nvl_writer;

void nvl_save_object(struct nvl_writer *writer, const char *name);
void nvl_save_list(struct nvl_writer *writer, const char *name);
/* Ends the innermost object or list. */
void nvl_save_end(struct nvl_writer *writer);
void nvl_save_uint(struct nvl_writer *writer, const char *name, uint64_t number);
void nvl_save_bool(struct nvl_writer *writer, const char *name, bool truth);
void nvl_save_text(struct nvl_writer *writer, const char *name, const char *text);
void nvl_save_bytes(struct nvl_writer *writer, const char *name, const void *data, size_t len);
/* Extends the byte string that has just been saved. */
void nvl_save_more_bytes(struct nvl_writer *writer, const void *data, size_t len);
/* The descriptor stays open across the exec. It remains the caller's if the upgrade is called off. */
void nvl_save_fd(struct nvl_writer *writer, const char *name, int fd);
/* Calls the upgrade off, with this reason. */
void nvl_save_fail(struct nvl_writer *writer, int code, const char *format, ...) NVL_PRINTF(3);

/* Reading. A reader stands for one member. It is a plain value, which any thread may copy and use until the
 * hosts are served again. Then the record is wiped, so keep no pointer into it. A zeroed reader is an absent
 * member. The functions below read the member `name` of an object, or the reader's own member if `name` is
 * NULL.
 *
 * A member of the wrong type, or beyond the stated limit, reads as absent and sets `*is_damaged`. To give up
 * only one connection for such a fault, point a copy's `is_damaged` to a flag of your own; the readers that
 * come from that copy inherit it. Damage that reaches the record's own flag ends in a plain start. */
struct nvl_reader {
	const uint8_t *member;
	struct nvl_record *record;
	bool *is_damaged;
};

/* Returns an object or a list. */
struct nvl_reader nvl_saved(struct nvl_reader reader, const char *name);
bool nvl_saved_has(struct nvl_reader reader, const char *name);
uint64_t nvl_saved_uint(struct nvl_reader reader, const char *name, uint64_t max);
bool nvl_saved_bool(struct nvl_reader reader, const char *name);
/* Never NULL. The text fits into `size` bytes, with its terminator. */
const char *nvl_saved_text(struct nvl_reader reader, const char *name, size_t size);
/* Never NULL. The bytes are not aligned. */
const void *nvl_saved_bytes(struct nvl_reader reader, const char *name, size_t max, size_t *len);
/* For a byte string of exactly `size` bytes. Without one, it zeroes `to` and returns false. */
bool nvl_saved_copy(struct nvl_reader reader, const char *name, void *to, size_t size);
/* Makes a descriptor the caller's, with FD_CLOEXEC set. Returns -1 if it is absent or taken already. Those
 * that nobody takes are closed with the record. */
int nvl_saved_fd(struct nvl_reader reader, const char *name);
/* For a fault that only the caller can see. */
void nvl_saved_reject(struct nvl_reader reader);

/* A look-up by name takes time in proportion to the object's members, so keep many things in a list. */
struct nvl_reader nvl_saved_first(struct nvl_reader list);
struct nvl_reader nvl_saved_next(struct nvl_reader list, struct nvl_reader item);
size_t nvl_saved_count(struct nvl_reader list);

/* Visits the items of the list `name` of `object`. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared */
#define nvl_for_each_saved(item, object, name)                                                               \
	for (struct nvl_reader item##_list = nvl_saved((object), (name)),                                    \
			       item = nvl_saved_first(item##_list);                                          \
	     item.member; item = nvl_saved_next(item##_list, item))
/* NOLINTEND(bugprone-macro-parentheses) */

/* Whole records, for the code that leads an upgrade and for tests. A record is in a memfd, which never
 * reaches a disk. Its root is an object. */
int nvl_writer_new(struct nvl_writer **out, struct nvl_error *err);
/* Returns the record's descriptor, which remains the writer's, or a negative errno value. */
int nvl_writer_finish(struct nvl_writer *writer, struct nvl_error *err);
/* Says whether the record and the descriptors that it names stay open across an exec. */
void nvl_writer_bequeath(struct nvl_writer *writer, bool stay_open);
void nvl_writer_free(struct nvl_writer *writer);

/* Takes `fd` over, and checks the record's version and structure. The record then owns the descriptors that
 * it names. */
int nvl_handover_open(int fd, struct nvl_record **out, struct nvl_error *err);
struct nvl_reader nvl_handover_root(struct nvl_record *record);
bool nvl_handover_is_damaged(const struct nvl_record *record);
void nvl_handover_close(struct nvl_record *record);
