/* What systemd is told, through the datagram socket that NOTIFY_SOCKET names. */
#pragma once

#include <nvlane/target.h>

/* Reports readiness, keeps the watchdog content while every reactor turns, and reports the stop. It returns
 * when SIGINT or SIGTERM has come. Without systemd it only waits. */
void notify_until_signal(struct nvl_target *target);
