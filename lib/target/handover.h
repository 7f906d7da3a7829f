/* The steps of an upgrade, in which the process executes another program and its hosts stay connected.
 *
 * Every step runs on the control thread, which keeps control throughout. No other change is under way.
 *
 * The old program:
 *   1. The new program is tried in a child.
 *   2. nvl_target_check_reservation_files, nvl_target_prepare_disks and nvl_target_hold_connections do what
 *      they can while hosts are served.
 *   3. The pause begins: nvl_target_pause_connections, nvl_nvmf_pause, nvl_target_pause_disks and
 *      nvl_target_freeze_connections. The reactors still take turns.
 *   4. The reactors are parked. nvl_target_save_disks, nvl_nvmf_save and nvl_target_save_connections each
 *      fill one object of the record. They may read any reactor's data, and must wait for no reactor.
 *   5. The exec, on a thread that has never used io_uring. It is the only point of no return.
 * If anything fails, even the exec, the reactors take turns again, and step 9 undoes the rest.
 *
 * The new program, which takes no new connection before step 9:
 *   6. nvl_target_inherit_disks and nvl_target_inherit_listeners, before the target has started. They note
 *      what step 7 is to take over instead of making it anew.
 *   7. The configuration is restored, as from a state file. What cannot be made waits.
 *   8. nvl_target_restore_disks, nvl_nvmf_restore and nvl_target_restore_connections.
 *   9. nvl_target_resume_disks, nvl_target_resume_connections and nvl_nvmf_resume. The pause ends.
 *  10. The record is closed, and its readers become invalid. The slow disks return; see heritage.h.
 * If a step fails, the program executes itself once more, for a plain start.
 *
 * A target that waits for framework_start_init has no disks and no connections, and skips all these calls. */
#pragma once

#include "handover/closed.h"
#include "target/target.h"

/* How long the I/O that disks have may take to end. Hosts' Keep Alive commands are answered meanwhile. */
#define NVL_UPGRADE_PATIENCE (3 * SEC)

/* The three functions that resume must cope with any earlier step having failed, or not having run. */

/* Refuses the upgrade if a namespace would have to wait in the new program, for a file that it cannot read.
 */
int nvl_target_check_reservation_files(struct nvl_target *target, struct nvl_error *err);

/* It may refuse the upgrade. */
int nvl_target_prepare_disks(struct nvl_target *target, struct nvl_error *err);
/* No host's command is running. It ends the disks' own work, or fails at `deadline` and names the disk. */
int nvl_target_pause_disks(struct nvl_target *target, uint64_t deadline, struct nvl_error *err);
void nvl_target_save_disks(struct nvl_target *target, struct nvl_writer *writer);
int nvl_target_inherit_disks(struct nvl_target *target, struct nvl_reader disks, struct nvl_error *err);
int nvl_target_restore_disks(struct nvl_target *target, struct nvl_reader disks, struct nvl_error *err);
void nvl_target_resume_disks(struct nvl_target *target);

/* Stops accepting, and lets handshakes end. It may refuse the upgrade. */
int nvl_target_hold_connections(struct nvl_target *target, struct nvl_error *err);
/* Stops the input of I/O queues. */
void nvl_target_pause_connections(struct nvl_target *target);
/* Stops all input. */
void nvl_target_freeze_connections(struct nvl_target *target);
void nvl_target_save_connections(struct nvl_target *target, struct nvl_writer *writer);
int nvl_target_inherit_listeners(struct nvl_target *target, struct nvl_reader connections,
				 struct nvl_error *err);
int nvl_target_restore_connections(struct nvl_target *target, struct nvl_reader connections,
				   struct nvl_error *err);
void nvl_target_resume_connections(struct nvl_target *target);
