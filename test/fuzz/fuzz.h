/* What every fuzz target has: a real nvl_target on a simulated machine, with one thread and its own clock. */
#pragma once

#include "target/target.h"

#include <nvlane/target.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *one, size_t one_size, const uint8_t *other, size_t other_size,
				 uint8_t *out, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

/* For mutators: a random number below `limit`. */
static inline size_t pick(unsigned *seed, size_t limit)
{
	return (size_t)rand_r(seed) % limit;
}

/* The linker sends calls of `name` to `fake_name`; mk/fuzz.mk finds these by their symbols. */
#define REPLACE(name) extern __typeof__(name) fake_##name __asm__("__wrap_" #name)
#define KEEP_REAL(name) extern __typeof__(name) real_##name __asm__("__real_" #name)

#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))
_Noreturn void fail(const char *format, ...) NVL_PRINTF(1);

/* No process has a descriptor this high, so a call that is not replaced fails with EBADF. */
#define FAKE_FD_BASE 0x7fff0000
#define REACTORS 2

/* A target that has not started. The clock begins anew, and the random numbers follow from `seed`. */
struct nvl_target *machine_boot(uint32_t seed);

/* Destroys the target, and checks that every buffer has come back. */
void machine_halt(void);

/* Runs the reactors until they have nothing to do. */
void machine_settle(void);
void machine_wait(uint64_t duration);

/* Hands the descriptor to the port that was opened `index`th among those that listen. */
bool machine_accept(unsigned index, int fd);

/* Takes the buffers that are free from the pool, so that ASan sees any further use of them. */
void buffers_quarantine(struct nvl_pool *pool);

/* If it is set, workers' jobs wait there for the fuzz target to run them. */
extern struct nvl_list *held_jobs;

/* Until it is set, no disk's file and no key file with "late" in its path exists. */
extern bool late_files_exist;

/* What every key file holds. */
#define FAKE_SECRET ((struct nvl_secret){ .hash = 1, .len = 32, .bytes = { 7 } })

/* The only directory in which the target may open files. */
const char *scratch_directory(void);
