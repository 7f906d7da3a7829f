/* A disk that forgets what is written and reads as zeros. */
#include "bdev/handover.h"

#define PAGE 4096U
#define HINT "No size suits this disk better than another"

/* One window: room for headers, and then the zeros. It takes no memory until a socket group registers it. */
static uint8_t window[NVL_WINDOW_HEADERS + NVL_BUF_MAX] __attribute__((aligned(PAGE)));
static uint8_t *const zeros = window + NVL_WINDOW_HEADERS;
static uint64_t header_claims;
static struct nvl_region region_of_zeros = {
	.memory = window, .size = sizeof(window), .header_claims = &header_claims, .references = 1
};

/* On Intel, a copy that ends just before an absent page stalls, each time. */
static void map_zeros(void)
{
	for (size_t at = 0; at < NVL_BUF_MAX; at += PAGE)
		(void)*(volatile uint8_t *)&zeros[at];
}

static int null_open(struct nvl_bdev *bdev, struct nvl_error *err)
{
	map_zeros();
	if (nvl_uuid_is_null(&bdev->uuid))
		nvl_uuid_random(&bdev->uuid);
	bdev->opts.uuid = bdev->uuid;
	if (bdev->opts.taken_over) {
		bdev->lends = false;
		bdev->lacks = NVL_BDEV_LACKS_LOANS;
		bdev->has_cache = true; /* so that a flush fails too */
	}
	bdev->unmapped_reads_zero = true;
	bdev->atomic_write_size = bdev->physical_block_size;
	return nvl_bdev_check_geometry(&bdev->opts, err);
}

static void null_submit(struct nvl_bdev_io *io)
{
	if (unlikely(io->channel->bdev->opts.taken_over)) {
		nvl_bdev_complete(io, NVL_BDEV_TAKEN);
		return;
	}
	if (io->op == NVL_BDEV_READ)
		memset(io->data, 0, io->len);
	nvl_bdev_complete(io, NVL_SC_SUCCESS);
}

static const uint8_t *null_lend(NVL_UNUSED struct nvl_bdev *bdev, NVL_UNUSED uint64_t offset,
				NVL_UNUSED uint32_t len, struct nvl_region **region)
{
	*region = &region_of_zeros;
	return zeros;
}

const struct nvl_param nvl_null_params[] = {
	NVL_BDEV_OPT(TEXT, name, .flags = NVL_REQUIRED, .help = "Name of the new disk"),
	NVL_BDEV_GEOMETRY,
	NVL_BDEV_OPT(UUID, uuid, .cli = "-u", .help = "UUID; random if left out"),
	NVL_BDEV_OPT(
		BOOL, taken_over, .flags = NVL_SAVE_IF_SET,
		.help = "Fail all I/O in a way that stops a mirror; bdev_raid_take_over makes such a disk"),
	NVL_BDEV_NO_METADATA,
	NVL_IGNORED(UINT, "preferred_write_alignment", .cli = "-a", .help = HINT),
	NVL_IGNORED(UINT, "preferred_write_granularity", .cli = "-g", .help = HINT),
	NVL_IGNORED(UINT, "optimal_write_size", .cli = "-s", .help = HINT),
	NVL_IGNORED(UINT, "preferred_unmap_alignment", .cli = "-c", .help = HINT),
	NVL_IGNORED(UINT, "preferred_unmap_granularity", .cli = "-r", .help = HINT),
	NVL_PARAMS_END,
};

const struct nvl_bdev_driver nvl_null_driver = {
	.name = "null",
	.product = "Null disk",
	.params = nvl_null_params,
	.size = sizeof(struct nvl_bdev),
	.channel_size = sizeof(struct nvl_bdev_channel),
	.handover = &nvl_bdev_stateless,
	.open = null_open,
	.submit = null_submit,
	.lend = null_lend,
};
