/* What sock_impl_set_options and sock_set_default_impl set. */
#pragma once

#include "util/error.h"
#include "util/param.h"

enum nvl_sock_kind { NVL_SOCK_POSIX, NVL_SOCK_URING, NVL_SOCK_SSL, NVL_SOCK_KINDS };
extern const char *const nvl_sock_kind_names[];

/* The values of enable_placement_id. The first four are SPDK's. */
enum nvl_placement_mode {
	NVL_PLACE_BY_LOAD,
	NVL_PLACE_BY_NAPI,
	NVL_PLACE_BY_CPU,
	NVL_PLACE_BY_MARK,
	NVL_PLACE_AUTOMATIC
};

#define NVL_TLS_VERSION 13

struct nvl_sock_opts {
	uint32_t impl_name;
	uint32_t recv_buf_size, send_buf_size;
	bool enable_recv_pipe, enable_quickack;
	uint32_t enable_placement_id;
	bool enable_zerocopy_send_server, enable_zerocopy_send_client;
	uint32_t zerocopy_threshold, tls_version;
	bool enable_ktls, zerocopy_force, zerocopy_pin_only;
	uint32_t busy_poll_usecs;
	uint16_t busy_poll_budget;
	bool prefer_busy_poll;
	uint32_t napi_defer_hard_irqs, gro_flush_timeout, irq_suspend_timeout;
};
extern const struct nvl_param nvl_sock_params[];
#define NVL_SOCK_KIND_PARAM                                                                                  \
	NVL_PARAM(CHOICE, struct nvl_sock_opts, impl_name, .flags = NVL_REQUIRED, .cli = "-i --impl",        \
		  .choices = nvl_sock_kind_names, .help = "Socket implementation")

static inline bool nvl_sock_may_poll(const struct nvl_sock_opts *opts)
{
	return opts->busy_poll_usecs && opts->enable_placement_id != NVL_PLACE_BY_LOAD &&
	       opts->enable_placement_id != NVL_PLACE_BY_CPU;
}

static inline bool nvl_sock_sets_nic_queues(const struct nvl_sock_opts *opts)
{
	return opts->napi_defer_hard_irqs || opts->gro_flush_timeout || opts->irq_suspend_timeout;
}

struct nvl_sock_config {
	enum nvl_sock_kind default_kind;
	struct nvl_sock_opts opts[NVL_SOCK_KINDS];
};

void nvl_sock_config_init(struct nvl_sock_config *config);
/* Lets uring and ssl inherit the options that they leave at their defaults. Published recipes set the options
 * of posix, whichever implementation runs. */
void nvl_sock_config_settle(struct nvl_sock_config *config);

/* Makes posix the default, with uring's options. */
void nvl_sock_config_fall_back(struct nvl_sock_config *config);
int nvl_sock_check_opts(const struct nvl_sock_opts *opts, struct nvl_error *err);
