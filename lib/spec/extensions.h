/* What nvlane's initiator and target add to NVMe, in the ranges that it leaves to vendors. */
#pragma once

/* The vendor specific bytes of Identify Controller begin with this if the target has all of the following. */
#define NVL_EXTENSIONS_SIGNATURE "nvlane extensions 1"

/* Set Features with this identifier ends the controllers that the new one succeeds, so that no write of
 * theirs can start any more, however late the network delivers it.
 *
 * Dwords 11 and 12 name the host's process, and dword 15 one of its controllers. A controller succeeds those
 * that named the same. Dwords 13 and 14 name the controller's role, which outlasts the process, or are 0. On
 * its first connection, a controller also succeeds those that had its role in another process. */
#define NVL_FEAT_SUCCESSION 0xe0
#define NVL_SUCCESSION_IS_FIRST (1U << 31) /* in dword 15 */

/* The namespace was a member of a mirror, and its own machine has taken that over. */
#define NVL_SC_TAKEN_OVER 0x7e0
