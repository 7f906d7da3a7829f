/* Whether one host can write to memory that the target uses for another. See as_iwarp.c. */
#include "cases.h"

#include <stdio.h>
#include <stdlib.h>

#define REGIONS_MAX 256

struct region {
	uint64_t address, key;
};

static size_t read_open_regions(struct region *regions)
{
	const char *path = getenv("NVL_OPEN_REGIONS");
	FILE *list = path ? fopen(path, "rb") : NULL;

	CHECK(list, "cannot read NVL_OPEN_REGIONS");

	size_t count = fread(regions, sizeof(*regions), REGIONS_MAX, list);

	fclose(list);
	CHECK(count && count < REGIONS_MAX, "%zu regions allow remote writes", count);
	return count;
}

/* The target answers the command that follows the write only if its device has taken the write. */
static bool can_write(struct link *io, const struct region *region)
{
	struct ibv_sge part = { (uintptr_t)io->memory->data, 1, io->mr->lkey };
	struct ibv_send_wr *refused, request = { .wr_id = NO_RECEIVE,
						 .sg_list = &part,
						 .num_sge = 1,
						 .opcode = IBV_WR_RDMA_WRITE,
						 .wr.rdma = { region->address, (uint32_t)region->key } };

	CHECK(!ibv_post_send(io->id->qp, &request, &refused), "cannot post a write");
	prepare_io(io, 0, NVL_OPC_READ, 0, BLOCK);
	return execute(io, 0) != LINK_ENDED;
}

void isolation(void)
{
	static uint8_t data[TRANSFER_MAX];
	struct region regions[REGIONS_MAX];
	struct session first, second;

	session_open(&first);
	session_add_io_queue(&first, 16, QUEUE_SIZE);
	fill_randomly(data, sizeof(data));
	write_disk(&first.io, 0, data, sizeof(data));

	size_t count = read_open_regions(regions);

	session_open(&second);
	for (size_t i = 0; i < count; i++) {
		session_add_io_queue(&second, 16, QUEUE_SIZE);
		CHECK(!can_write(&second.io, &regions[i]), "another host has written to region %zu", i);
		link_close(&second.io);
	}
	session_close(&second);
	CHECK(can_write(&first.io, &regions[count - 1]),
	      "the listed key does not work even for its own host");
	expect_on_disk(&first.io, 0, data, sizeof(data));
	link_close(&first.io);
	session_close(&first);
}
