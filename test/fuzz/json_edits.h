/* Changes to JSON text that mostly leave it JSON, and so get past the parser to the methods. */
#pragma once

#include "util/base.h"

/* Both return the new length, which is at most `room`. */
size_t json_mutate(uint8_t *text, size_t len, size_t room, unsigned *seed);

/* Adds one call of `other`, or one member of an object. */
size_t json_graft(uint8_t *text, size_t len, size_t room, const uint8_t *other, size_t other_len,
		  unsigned *seed);
