/* RPC methods of the program's own. Clients, rpc.py and configuration files use them like any other. */
#ifndef NVLANE_METHOD_H
#define NVLANE_METHOD_H

#include <nvlane/target.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NVL_ARGS_MAX 32
#define NVL_ARG_TEXT_MAX 4095

/* The last two are texts. For a kind of disk, each names a disk that the new one is built on. Several disks
 * can be built on one that they only read. */
enum nvl_arg_type { NVL_ARG_TEXT, NVL_ARG_UINT, NVL_ARG_BOOL, NVL_ARG_DISK, NVL_ARG_DISK_TO_READ };

/* One parameter. A table of them ends with a row that has no name. A call is checked against the table before
 * the program sees it. */
struct nvl_arg_spec {
	const char *name; /* a-z, 0-9 and _, beginning with a letter */
	enum nvl_arg_type type;
	const char *help;
	bool required;
	uint64_t min, max;	 /* of a number; a max of 0 stands for 2^63 - 2 */
	uint64_t default_number; /* or 1 for true */
	const char *default_text;
};

/* A call's parameters. They last until the function that was given them returns. A name that is not in the
 * table, or has another type there, gives NULL, 0 or false. */
struct nvl_args;
const char *nvl_arg_text(const struct nvl_args *args, const char *name);
uint64_t nvl_arg_uint(const struct nvl_args *args, const char *name);
bool nvl_arg_bool(const struct nvl_args *args, const char *name);

/* A JSON object or array of a result. `key` is ignored in an array. Adding to NULL does nothing, and that is
 * what the last two give without memory. Bytes that are not UTF-8 are written as \xNN. */
struct nvl_reply;
void nvl_reply_text(struct nvl_reply *to, const char *key, const char *text);
void nvl_reply_uint(struct nvl_reply *to, const char *key, uint64_t number);
void nvl_reply_bool(struct nvl_reply *to, const char *key, bool truth);
struct nvl_reply *nvl_reply_object(struct nvl_reply *to, const char *key);
struct nvl_reply *nvl_reply_array(struct nvl_reply *to, const char *key);

/* Set `size` to the struct's sizeof. */
struct nvl_method_spec {
	size_t size;
	const char *name; /* as a parameter's; 63 bytes at most */
	const char *help;
	const struct nvl_arg_spec *args; /* or NULL */
	/* Returns 0 or a negative errno value. The result is the object `reply`, or true if that stays empty.
	 * It runs once the target has started, and while nothing else changes the configuration. It may
	 * block, and may make the calls of setup.h. */
	int (*run)(void *context, struct nvl_target *target, const struct nvl_args *args,
		   struct nvl_reply *reply, struct nvl_error *err);
	void *context;
	/* It is answered at once, even while a change is under way. So it must not block, and calls on the
	 * target fail with EDEADLK. */
	bool read_only;
};

/* Adds a method to every target of this process, for good: the texts and the table must last. There is room
 * for 256, of which a kind of disk takes two or three. Fails with EEXIST if the name is taken. Later releases
 * add methods, so put a name of your own, such as your product's, into it. */
int nvl_register_method(const struct nvl_method_spec *spec, struct nvl_error *err);

/* Fills in `err`, which may be NULL, and returns -code. `code` is an errno value of either sign. The format
 * may use %m for the text of `code`. */
int nvl_set_error(struct nvl_error *err, int code, const char *format, ...)
	__attribute__((__format__(__printf__, 3, 4)));

#ifdef __cplusplus
}
#endif
#endif
