#include "flags.h"

#include "util/log.h"
#include "util/text.h"

#include <stdio.h>
#include <strings.h>

#define DEPTH_MAX 65535
#define IO_SIZE_MAX (256 * MIB)
#define IO_COUNT_MAX (UINT64_C(1) << 60)

static int take_transport(const char *text, struct options *options, struct nvl_error *err)
{
	if (options->id_count == TRANSPORT_IDS_MAX)
		return nvl_fail(err, EINVAL, "it can be given %u times at most", TRANSPORT_IDS_MAX);
	return parse_transport_id(text, &options->ids[options->id_count++], err);
}

static int take_allowed_drive(const char *text, struct options *options, struct nvl_error *err)
{
	char address[NVL_PCI_ADDRESS_SIZE];
	size_t used = strlen(options->allowed_drives), room = sizeof(options->allowed_drives) - used;

	if (nvl_pci_parse_address(text, address, err))
		return -EINVAL;
	if ((size_t)snprintf(options->allowed_drives + used, room, "%s%s", used ? "," : "", address) >= room)
		return nvl_fail(err, EINVAL, "it can be given %u times at most", ALLOWED_CONTROLLERS_MAX);
	return 0;
}

static int take_io_count(const char *text, struct options *options, struct nvl_error *err)
{
	size_t len = strcspn(text, "%");
	char number[32];

	options->io_count = options->io_count_percent = 0;
	if (strcmp(text + len, "%") != 0 || len >= sizeof(number))
		return parse_count(text, 0, IO_COUNT_MAX, &options->io_count, err);
	nvl_text_copy(number, len + 1, text);
	return parse_count(number, 1, 10000, &options->io_count_percent, err);
}

static int take_bulk_writer(const char *text, struct options *options, struct nvl_error *err)
{
	const char *colon = strchr(text, ':');
	char size[32];

	if (!colon || (size_t)(colon - text) >= sizeof(size))
		return parse_count(text, 512, IO_SIZE_MAX, &options->bulk_size, err);
	nvl_text_copy(size, (size_t)(colon - text) + 1, text);
	if (parse_count(size, 512, IO_SIZE_MAX, &options->bulk_size, err))
		return -EINVAL;
	return parse_count(colon + 1, 1, DEPTH_MAX, &options->bulk_depth, err);
}

static int choose(const char *text, const char *const *names, uint64_t *index, struct nvl_error *err)
{
	char list[128];

	for (*index = 0; names[*index]; ++*index)
		if (!strcasecmp(text, names[*index]))
			return 0;
	return nvl_fail(err, EINVAL, "'%s' is none of %s", text, nvl_text_join(list, sizeof(list), names));
}

static int take_sock_kind(const char *text, struct options *options, struct nvl_error *err)
{
	return choose(text, nvl_sock_kind_names, &options->sock_kind, err);
}

/* As with the target's options, the choice holds for whichever sockets run. */
static int disable_zerocopy(const char *text, struct options *options, struct nvl_error *err)
{
	options->always_copies = true;
	return choose(text, nvl_sock_kind_names, &(uint64_t){ 0 }, err);
}

static int enable_zerocopy(const char *text, struct options *options, struct nvl_error *err)
{
	options->always_copies = false;
	return choose(text, nvl_sock_kind_names, &(uint64_t){ 0 }, err);
}

static int take_psk(const char *text, struct options *options, struct nvl_error *err)
{
	nvl_key_drop(options->psk);
	options->psk = NULL;
	return nvl_key_open("psk", text, NVL_KEY_TLS, &options->psk, err);
}

static int take_placement(const char *text, struct options *options, struct nvl_error *err)
{
	int rc = choose(text, NVL_CHOICES("0", "1", "2", "3", "none", "napi", "cpu", "mark"),
			&options->placement, err);

	options->placement %= NVL_PLACE_BY_MARK + 1;
	if (!rc && options->placement == NVL_PLACE_BY_CPU)
		nvl_notice("--placement %s has no effect: a host's connections stay on their cores", text);
	return rc;
}

static int take_log_level(const char *text, NVL_UNUSED struct options *options, struct nvl_error *err)
{
	uint64_t level;
	int rc = choose(text, NVL_CHOICES("error", "warning", "notice", "info", "debug"), &level, err);

	if (!rc)
		nvl_log_set_level((enum nvl_log_level)level);
	return rc;
}

static int take_log_flag(const char *text, NVL_UNUSED struct options *options, struct nvl_error *err)
{
	return nvl_log_set_flag(text, true, err);
}

static int add_latency_detail(NVL_UNUSED const char *text, struct options *options,
			      NVL_UNUSED struct nvl_error *err)
{
	options->latency_detail++;
	return 0;
}

/* clang-format off */
#define HEADING(text) { .help = (text), .kind = FLAG_HEADING }
#define SWITCH(field) FLAG_SWITCH, offsetof(struct options, field)
#define COUNT(field, least, most) FLAG_COUNT, offsetof(struct options, field), (least), (most)
#define REAL(field, least, most) FLAG_REAL, offsetof(struct options, field), (least), (most)
#define TEXT(field) FLAG_TEXT, offsetof(struct options, field)
#define CUSTOM(function) FLAG_CUSTOM, .take = (function)
#define TCP .only_tcp = true

const struct flag flags[] = {
	HEADING("Workload"),
	{ 'q', "io-depth", "N", "I/Os in flight, for each core and namespace", COUNT(depth, 1, DEPTH_MAX) },
	{ 'o', "io-size", "BYTES", "size of an I/O, such as 4096 or 4k", COUNT(io_size, 512, IO_SIZE_MAX) },
	{ 'w', "io-pattern", "NAME", "read, write, rw, randread, randwrite or randrw", TEXT(pattern) },
	{ 'M', "rwmixread", "PERCENT", "share of reads in rw and randrw", COUNT(read_percent, 0, 100) },
	{ 't', "time", "SECONDS", "how long to measure", REAL(seconds, 0.001, SECONDS_MAX) },
	{ 'a', "warmup-time", "SECONDS", "how long to run before that", REAL(warm_up_seconds, 0, SECONDS_MAX) },
	{ 'd', "number-ios", "N[%]", "stop each core and namespace after N I/Os, or N% of its size",
	  CUSTOM(take_io_count) },
	{ 'F', "zipf", "THETA", "skew random I/O towards the start", REAL(zipf_theta, 0, 10) },
	{ 'Q', "continue-on-error", "N", "go on after errors, and log every Nth",
	  COUNT(log_every_nth_error, 1, UINT32_MAX) },
	{ 0, "bulk-writer", "SIZE[:DEPTH]", "add a sequential writer to each core and namespace; depth 32",
	  CUSTOM(take_bulk_writer) },
	{ 0, "verify", NULL, "check every read, and read all writes back at the end", SWITCH(verify) },
	{ 0, "force", NULL, "write even over a partition table or a file system", SWITCH(force) },

	HEADING("Drives and queues"),
	{ 'r', "transport", "'KEY:VALUE ...'", "a target or a drive; may be repeated", CUSTOM(take_transport) },
	{ 'b', "allowed-pci-addr", "ADDRESS", "use only this local drive; may be repeated",
	  CUSTOM(take_allowed_drive) },
	{ 'c', "core-mask", "MASK", "cores, as 0x6 or [1-2]; the first if left out", TEXT(core_mask) },
	{ 0, "lcores", "MAP", "cores with their CPUs, as 0@2,1@2", TEXT(core_map) },
	{ 0, "use-every-core", NULL, "drive each namespace from all cores", SWITCH(use_every_core) },
	{ 'P', "num-qpairs", "N", "queues of each core to each controller",
	  COUNT(queues_per_core, 1, NVL_NVME_MAX_QUEUES) },
	{ 0, "separate-write-queues", NULL, "as many queues again, for the writes", SWITCH(separate_write_queues) },
	{ 0, "io-queue-size", "N", "entries in a queue", COUNT(queue_entries, 2, 4096) },
	{ 'k', "keepalive", "MS", "Keep Alive timeout; 10000 if left out", COUNT(keep_alive_ms, 0, UINT32_MAX),
	  .only_remote = true },
	{ 0, "dhchap-key", "FILE", "the DH-HMAC-CHAP key of this hostnqn", TEXT(dhchap_key), .only_remote = true },
	{ 0, "dhchap-ctrlr-key", "FILE", "the key that the target must prove it has", TEXT(dhchap_ctrlr_key),
	  .only_remote = true },

	HEADING("TCP"),
	{ 'H', "enable-tcp-hdgst", NULL, "header digests", SWITCH(header_digest), TCP },
	{ 'I', "enable-tcp-ddgst", NULL, "data digests", SWITCH(data_digest), TCP },
	{ 'S', "default-sock-impl", "NAME", "uring, or posix; ssl with --psk-path", CUSTOM(take_sock_kind), TCP },
	{ 0, "psk-path", "FILE", "use TLS, with the NVMeTLSkey-1 key in this file", CUSTOM(take_psk), TCP },
	{ 0, "tls-version", "N", "13, for TLS 1.3", COUNT(tls_version, NVL_TLS_VERSION, NVL_TLS_VERSION), TCP },
	{ 0, "enable-ktls", NULL, "let the kernel encrypt, where it can", SWITCH(enable_ktls), TCP },
	{ 0, "disable-ktls", NULL, "let OpenSSL encrypt, as it does otherwise", SWITCH(disable_ktls), TCP },
	{ 'z', "disable-zcopy", "IMPL", "always copy the data of writes", CUSTOM(disable_zerocopy), TCP },
	{ 'Z', "enable-zcopy", "IMPL", "send large batches without a copy, as it does otherwise",
	  CUSTOM(enable_zerocopy), TCP },
	{ 0, "zerocopy-threshold", "BYTES", "the smallest batch that is sent without a copy",
	  COUNT(zerocopy_threshold, 0, UINT32_MAX), TCP },
	{ 0, "sock-priority", "N", "SO_PRIORITY of the connections", COUNT(sock_priority, 0, INT16_MAX), TCP },
	{ 0, "placement", "MODE", "0 or none; 1 or napi polls the NIC queues; 3 or mark also sets SO_MARK",
	  CUSTOM(take_placement), TCP },
	{ 0, "busy-poll", "USECS", "time to spin on the NIC queues; implies --placement 1",
	  COUNT(busy_poll_usecs, 0, 1000), TCP },

	HEADING("Memory"),
	{ 's', "hugemem-size", "MIB", "hugepage memory to take at once", COUNT(memory_mib, 0, MIB) },
	{ 0, "no-huge", NULL, "use no hugepages", SWITCH(no_huge) },
	{ 'A', "buffer-alignment", "BYTES", "a power of 2; 512 if left out", COUNT(buffer_alignment, 64, 2 * MIB) },
	{ 0, "iova-mode", "MODE", "pa for drives without an IOMMU, which is unsafe; va if left out", TEXT(iova_mode) },
	{ 0, "vfio-vf-token", "UUID", "the token that a virtual function needs", TEXT(vfio_vf_token) },

	HEADING("Output"),
	{ 0, "discover", NULL, "list a target's subsystems, or the local drives", SWITCH(discover) },
	{ 0, "identify", NULL, "show controllers' and namespaces' Identify data", SWITCH(identify) },
	{ 0, "json", NULL, "print only JSON on stdout", SWITCH(json) },
	{ 'L', "enable-sw-latency-tracking", NULL, "percentiles for each row; twice, its histogram too",
	  CUSTOM(add_latency_detail) },
	{ 0, "transport-stats", NULL, "show each controller's queues, resets and aborts", SWITCH(transport_stats) },
	{ 0, "log-level", "LEVEL", "error, warning, notice, info or debug", CUSTOM(take_log_level) },
	{ 'T', "logflag", "NAME", "debug lines of nvme, sock, bdev or all", CUSTOM(take_log_flag) },
	{ 'h', "help", NULL, "show this text", SWITCH(help) },
	{ 'v', "help-full", NULL, "the same", SWITCH(help) },
	{ 0, "version", NULL, "show the version", SWITCH(version) },

	HEADING("Accepted, with no effect"),
	{ 'O', "io-unit-size", "BYTES", "an I/O has one buffer", FLAG_IGNORED },
	{ 'U', "num-unused-qpairs", "N", "every queue is used", FLAG_IGNORED },
	{ 'C', "max-completion-per-poll", "N", "a poll takes up to 64, or all that a socket has", FLAG_IGNORED },
	{ 'N', "no-shst-notification", NULL, "controllers are always shut down in order", FLAG_IGNORED },
	{ 'D', "disable-sq-cmb", NULL, "queues are always in host memory", FLAG_IGNORED },
	{ 'E', "enable-interrupt", NULL, "queues are always polled", FLAG_IGNORED },
	{ 'V', "enable-vmd", NULL, "drives behind VMD are not looked for", FLAG_IGNORED },
	{ 'l', "enable-ssd-latency-tracking", NULL, "vendors' log pages are not read", FLAG_IGNORED },
	{ 'm', "cpu-usage", NULL, "the use of cores is not measured", FLAG_IGNORED },
	{ 'y', "tpoint-group", "GROUP", "there are no trace points", FLAG_IGNORED },
	{ 'R', "enable-uring", NULL, "the kernel's block devices are not driven", FLAG_IGNORED },
	{ 'i', "shmem-grp-id", "ID", "no memory is shared with other processes", FLAG_IGNORED },
	{ 'g', "mem-single-seg", NULL, "no memory is shared with other processes", FLAG_IGNORED },
	{ 0, "enforce-numa", NULL, "a core's own node is preferred, never required", FLAG_IGNORED },
	{ 0, "env-context", "TEXT", "DPDK takes no further arguments", FLAG_IGNORED },
	{ 0, "zerocopy-threshold-sock-impl", "IMPL", "the threshold holds for all sockets", FLAG_IGNORED },
	{ 0, "transport-tos", "N", "the RDMA port's default applies", FLAG_IGNORED },
	{ 0, "rdma-srq-size", "N", "each queue has its own receives", FLAG_IGNORED },

	HEADING("Refused"),
	{ 'e', "metadata", "FORMAT", "blocks have no metadata or protection information", FLAG_REFUSED },
	{ 0, "psk-identity", "ID", "the identity follows from hostnqn and subnqn", FLAG_REFUSED },
};
/* clang-format on */
const unsigned flag_count = NVL_COUNT(flags);
_Static_assert(NVL_COUNT(flags) <= FLAGS_MAX, "getopt's tables have this size");
