/* Keeping the memory of RAM disks through an upgrade. env/memory.h has the rest of struct nvl_bulk. */
#pragma once

#include "env/memory.h"
#include "handover/record.h"

/* Fails for memory that is in no file, which an exec would destroy. */
int nvl_bulk_check_survives(const struct nvl_bulk *bulk, struct nvl_error *err);

/* Each adds to the open object. The second comes once, after the first has been called for every disk. */
void nvl_bulk_save(const struct nvl_bulk *bulk, struct nvl_writer *writer);
void nvl_bulk_save_files(struct nvl_writer *writer);

int nvl_bulk_inherit_files(struct nvl_reader disks, struct nvl_error *err);
/* In place of nvl_bulk_alloc. The pages are not mapped yet. */
int nvl_bulk_inherit(struct nvl_bulk *bulk, size_t size, struct nvl_reader disk, struct nvl_error *err);
/* Maps them all. I/O may go on meanwhile. */
void nvl_bulk_fault_in(const struct nvl_bulk *bulk);
/* Frees the inherited memory that nobody has taken, such as that of a disk which was being deleted. */
void nvl_bulk_free_unclaimed(void);
