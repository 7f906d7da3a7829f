/* Each case connects by itself, and returns only if the target has behaved. */
#pragma once

#include "session.h"

/* What is allowed, though Linux's host does not do it. */
void segments(void);
void invalidation(void);
void one_read_at_a_time(void);

/* What gets an error. */
void rejections(void);
void bad_descriptors(void);

/* What ends a connection. */
void wrong_keys(void);
void bad_capsules(void);
void overrun(void);
void no_connect(void);
void no_receives(void);
void silence(void);
/* It needs a target that runs with as_iwarp.c, and that has had no other host. */
void isolation(void);

/* Keeps a full queue of large transfers going, and says so once it has begun. Returns when the queue ends. */
void flood(void);
/* The same with one slow command, which leaves the emulator time for other things. */
void trickle(void);
