/* What systemd is told, through the datagram socket that NOTIFY_SOCKET names. */
#pragma once

#include <nvlane/target.h>
#include <signal.h>

/* Reports readiness, keeps the watchdog content while every reactor turns, and reports the stop. It returns
 * when one of the signals in `stop` has come, which must be blocked. Without systemd it only waits. */
void notify_until_signal(struct nvl_target *target, const sigset_t *stop);
