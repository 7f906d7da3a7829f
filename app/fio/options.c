#include "options.h"

#include "util/log.h"

#define OPTION(key, kind, field, text)                                                                       \
	{                                                                                                    \
		.name = (key), .lname = (key), .type = FIO_OPT_##kind, .help = (text),                       \
		.off1 = offsetof(struct engine_options, field), .category = FIO_OPT_C_ENGINE,                \
		.group = FIO_OPT_G_INVALID                                                                   \
	}

struct fio_option engine_option_table[] = {
	OPTION("spdk_json_conf", STR_STORE, json_conf, "The JSON file that creates the bdevs"),
	OPTION("spdk_conf", STR_STORE, conf, "Another name for spdk_json_conf"),
	OPTION("spdk_mem", INT, mem_mib, "MiB of hugepage memory to take at the start"),
	OPTION("spdk_rpc_listen_addr", STR_STORE, rpc_socket, "A Unix socket to answer RPCs on"),
	OPTION("log_flags", STR_STORE, log_flags, "Components whose debug lines to print, with commas"),
	OPTION("spdk_single_seg", BOOL, single_segment, "Has no effect"),
	OPTION("env_context", STR_STORE, env_context, "Has no effect"),
	OPTION("initial_zone_reset", INT, initial_zone_reset, "Has no effect"),
	OPTION("zone_append", INT, zone_append, "Has no effect"),
	{ 0 },
};

const char *options_config_path(const struct engine_options *options)
{
	return options->json_conf ? options->json_conf : options->conf;
}

int options_check(const struct thread_data *td, struct nvl_error *err)
{
	const struct engine_options *options = td->eo;

	if (!td->o.use_thread)
		return nvl_fail(err, EINVAL, "set thread=1: the jobs share their bdevs in one process");
	if (td->o.io_submit_mode == IO_MODE_OFFLOAD)
		return nvl_fail(err, EINVAL,
				"io_submit_mode=offload is not supported: a job polls its own queues");
	if (options->conf && options->json_conf)
		return nvl_fail(err, EINVAL, "spdk_conf and spdk_json_conf exclude each other");
	return 0;
}

static void set_log_flags(const char *list)
{
	struct nvl_error err;
	char flag[64];

	for (const char *at = list; *(at += strspn(at, ", ")); at += strcspn(at, ", ")) {
		snprintf(flag, sizeof(flag), "%.*s", (int)strcspn(at, ", "), at);
		if (nvl_log_set_flag(flag, true, &err))
			nvl_warn_limited("a part of log_flags has no effect: %s", err.message);
	}
}

void options_apply(const struct engine_options *options)
{
	const struct {
		bool is_set;
		const char *name, *reason;
	} inert[] = {
		{ options->single_segment, "spdk_single_seg", "no memory is shared with other processes" },
		{ options->env_context, "env_context", "DPDK takes no further arguments" },
		{ options->initial_zone_reset, "initial_zone_reset", "no bdev is zoned" },
		{ options->zone_append, "zone_append", "no bdev is zoned" },
	};
	static bool reported[NVL_COUNT(inert)];

	for (size_t i = 0; i < NVL_COUNT(inert); i++) {
		if (inert[i].is_set && !reported[i])
			nvl_notice("%s has no effect: %s", inert[i].name, inert[i].reason);
		reported[i] |= inert[i].is_set;
	}
	if (options->log_flags)
		set_log_flags(options->log_flags);
}
