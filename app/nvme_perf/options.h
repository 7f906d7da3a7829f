/* The command line. */
#pragma once

#include "env/pci.h"
#include "values.h"

#define TRANSPORT_IDS_MAX 1024U
#define ALLOWED_CONTROLLERS_MAX 256U
#define SECONDS_MAX 31536000 /* a year */
#define NOT_GIVEN UINT64_MAX

struct options {
	uint64_t depth, io_size, read_percent;
	const char *pattern;
	bool random;
	double seconds, warm_up_seconds, zipf_theta;
	uint64_t io_count, io_count_percent;
	uint64_t bulk_size, bulk_depth;
	uint64_t buffer_alignment;
	uint64_t log_every_nth_error; /* 0 stops at the first */
	bool verify, force;

	unsigned id_count;
	struct transport_id ids[TRANSPORT_IDS_MAX];
	char allowed_drives[ALLOWED_CONTROLLERS_MAX * NVL_PCI_ADDRESS_SIZE]; /* comma-separated */

	const char *core_mask, *core_map;
	bool use_every_core, separate_write_queues;
	uint64_t queues_per_core, queue_entries;

	const char *dhchap_key, *dhchap_ctrlr_key;
	struct nvl_dhchap_keys dhchap;

	bool header_digest, data_digest, enable_ktls, disable_ktls, always_copies;
	struct nvl_key *psk;
	uint64_t tls_version, zerocopy_threshold;
	uint64_t sock_kind, sock_priority, placement, busy_poll_usecs, keep_alive_ms;

	bool no_huge;
	uint64_t memory_mib;
	const char *vfio_vf_token, *iova_mode;

	bool help, version, discover, identify, json, transport_stats;
	unsigned latency_detail;
};

int parse_options(int argc, char **argv, struct options *options, struct nvl_error *err);
/* Reads the DH-HMAC-CHAP keys, and gives them to every transport ID. */
int open_dhchap_keys(struct options *options, struct nvl_error *err);
void print_help(void);

static inline bool options_write(const struct options *options)
{
	return options->read_percent < 100 || options->bulk_size;
}
