/* The pins of --iova-mode pa in an upgrade; see physical.h.
 *
 * The kernel would undo them some time after the exec. The new program plans its memory by the hugepages that
 * are free at its start, so it takes their descriptor over and undoes them first. No drive does DMA by then.
 */
#pragma once

/* Returns -1 if there are none. */
int nvl_pins_descriptor(void);
/* Closes `fd`, which may be -1. */
void nvl_pins_drop_inherited(int fd);
