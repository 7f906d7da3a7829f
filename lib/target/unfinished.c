/* Steps that have not been written yet. */
#include "nvmf/handover.h"
#include "target/handover.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* clang-format off */





int nvl_target_prepare_disks(struct nvl_target *target, struct nvl_error *err) { return 0; }

int nvl_target_pause_disks(struct nvl_target *target, uint64_t deadline, struct nvl_error *err) { return 0; }

void nvl_target_save_disks(struct nvl_target *target, struct nvl_writer *writer) {}

int nvl_target_inherit_disks(struct nvl_target *target, struct nvl_reader disks, struct nvl_error *err) { return 0; }

int nvl_target_restore_disks(struct nvl_target *target, struct nvl_reader disks, struct nvl_error *err) { return 0; }

void nvl_target_resume_disks(struct nvl_target *target) {}

void nvl_target_settle_disks(struct nvl_target *target) {}

