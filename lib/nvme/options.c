#include "nvme/options.h"

#define OPT(kind, field, ...) NVL_PARAM(kind, struct nvl_nvme_opts, field, __VA_ARGS__)
#define A_DAY_IN_US UINT64_C(86400000000)
#define FABRICS "Concerns multipath"
#define RDMA_FIXED "RDMA connections have fixed settings"
#define WEIGHTS "Concerns weighted arbitration"

const struct nvl_param nvl_nvme_params[] = {
	OPT(CHOICE, action_on_timeout, .cli = "-a", .choices = NVL_CHOICES("none", "reset", "abort"),
	    .help = "For a command that times out: only log it, reset the drive, or try Abort first"),
	OPT(UINT, timeout_us, .cli = "-t", .max = A_DAY_IN_US,
	    .help = "Timeout of an I/O command; 0 for none, and no watch for silence either"),
	OPT(UINT, timeout_admin_us, .max = A_DAY_IN_US,
	    .help = "Timeout of an admin command; 0 for 30 s, or 10 s to a connected remote controller"),
	OPT(INT, bdev_retry_count, .cli = "-r", .dflt = 3,
	    .help = "Retries of a command that fails and allows them, or meets a reset; -1 for 1,000"),
	{ .name = "retry_count",
	  .type = NVL_PARAM_INT,
	  .flags = NVL_NOT_SAVED,
	  .cli = "-n",
	  .dflt = 3,
	  .offset = offsetof(struct nvl_nvme_opts, bdev_retry_count),
	  .size = sizeof(int32_t),
	  .help = "The old name of bdev_retry_count" },
	OPT(BOOL, delay_cmd_submit, .cli = "!-d !--disable-delay-cmd-submit", .dflt = true,
	    .help = "Ring the doorbell once a turn, not once a command"),
	NVL_IGNORED(UINT, "nvme_adminq_poll_period_us", .cli = "-p", .dflt = 10000,
		    .help = "The admin queue is polled only while it is in use"),
	NVL_IGNORED(UINT, "nvme_ioq_poll_period_us", .cli = "-i",
		    .help = "Busy queues are polled every turn"),
	NVL_IGNORED(UINT, "io_queue_requests", .cli = "-s",
		    .help = "Requests are part of the host's commands"),
	NVL_IGNORED(BOOL, "enable_flush", .help = "Flush always reaches the drive"),
	NVL_IGNORED(BOOL, "generate_uuids", .help = "A namespace without an identifier always gets one"),
	NVL_IGNORED(BOOL, "nvme_error_stat", .cli = "-m", .help = "Errors are counted as one total"),
	NVL_IGNORED(BOOL, "allow_accel_sequence", .help = "There are no accelerators"),
	NVL_IGNORED(UINT, "arbitration_burst", .help = WEIGHTS),
	NVL_IGNORED(UINT, "low_priority_weight", .help = WEIGHTS),
	NVL_IGNORED(UINT, "medium_priority_weight", .help = WEIGHTS),
	NVL_IGNORED(UINT, "high_priority_weight", .help = WEIGHTS),
	OPT(UINT, keep_alive_timeout_ms, .cli = "-k", .dflt = 10000,
	    .help = "Keep Alive timeout of remote controllers; 0 for none"),
	NVL_IGNORED(UINT, "transport_retry_count", .cli = "-c", .dflt = 4, .help = RDMA_FIXED),
	NVL_IGNORED(UINT, "transport_ack_timeout", .cli = "-e", .help = RDMA_FIXED),
	NVL_RECONNECT_PARAMS(struct nvl_nvme_opts, 0),
	NVL_IGNORED(BOOL, "disable_auto_failback", .cli = "-f", .help = FABRICS),
	NVL_IGNORED(UINT, "transport_tos",
		    .help = "Over TCP, use a controller's priority; over RDMA, the port's default applies"),
	NVL_IGNORED(BOOL, "io_path_stat", .help = FABRICS),
	NVL_IGNORED(UINT, "rdma_srq_size", .cli = "-q", .help = RDMA_FIXED),
	NVL_IGNORED(UINT, "rdma_max_cq_size", .help = RDMA_FIXED),
	NVL_IGNORED(UINT, "rdma_cm_event_timeout_ms",
		    .help = "Use a controller's fabrics_connect_timeout_us instead"),
	NVL_IGNORED(BOOL, "rdma_umr_per_io", .help = "Memory is registered once"),
	OPT(UINT, tcp_connect_timeout_ms, .help = "Timeout of each step of connecting over TCP; 0 for 10 s"),
	NVL_DHCHAP_PARAMS(struct nvl_nvme_opts),
	NVL_UNSTORED(OBJECT, "multipath_opts", .members = nvl_multipath_params, .help = FABRICS),
	NVL_PARAMS_END,
};

const struct nvl_param nvl_multipath_params[] = {
	NVL_IGNORED(TEXT, "policy", .dflt_text = "active_passive", .help = FABRICS),
	NVL_IGNORED(TEXT, "selector", .help = FABRICS),
	NVL_IGNORED(UINT, "min_io", .help = FABRICS),
	NVL_PARAMS_END,
};
