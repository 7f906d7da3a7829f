/* What systemd is told, through the datagram socket that NOTIFY_SOCKET names. */
#pragma once

#include <nvlane/target.h>

/* Call this first. It is nvl_target_take_over, which may wait long for disks, with the watchdog kept content.
 */
int notify_take_over(struct nvl_target *target, bool *has_taken_over, struct nvl_error *err);

/* Reports readiness, keeps the watchdog content while every reactor turns, and reports the stop. It returns
 * when SIGINT or SIGTERM has come. Without systemd it only waits. */
void notify_until_signal(void);
