/* Trying another program in a child, and executing it in place of this one. These calls block. */
#pragma once

#include "util/error.h"

#include <limits.h>
#include <signal.h>
#include <sys/stat.h>

/* The argument that asks a program whether it can take over. */
#define NVL_CHECK_FLAG "--check-upgrade"
/* How long the program may take to answer. */
#define NVL_CHECK_TIME (10 * SEC)

/* How this process was started. The next program is started in the same way. */
struct nvl_process {
	char *const *argv;
	char path[PATH_MAX]; /* where the program is installed */
	sigset_t blocked;
	int parent_death_signal;
	/* These may be NULL. */
	void (*before_exec)(void *context), (*exec_failed)(void *context);
	void *context;
};

/* A program is used through its descriptor, so that the file that was tried is the one that is executed. */
struct nvl_program {
	char path[PATH_MAX];
	int fd;
	struct stat about;
};

/* Fills in what the calling thread shows of the process's start. */
void nvl_process_observe(struct nvl_process *process);
/* Returns the descriptor of the record that the previous program has left, once; otherwise -1. */
int nvl_process_inherited_record(const struct nvl_process *process);
/* The name that ps shows. An exec by descriptor changes it. */
void nvl_process_get_name(char name[16]);
void nvl_process_set_name(const char *name);
/* An exec waits for every thread to end. This fails if one of them sleeps in the kernel, deaf to signals,
 * until `deadline`. */
int nvl_process_await_threads(uint64_t deadline, struct nvl_error *err);

int nvl_program_open(struct nvl_program *program, const char *path, struct nvl_error *err);
void nvl_program_close(struct nvl_program *program);

/* Runs the program with NVL_CHECK_FLAG before the process's own arguments, and with `input_fd` as its
 * standard input. `output` gets what it prints. Fails unless it exits with 0 in time. */
int nvl_program_try(const struct nvl_program *program, const struct nvl_process *process, int input_fd,
		    char *output, size_t size, struct nvl_error *err);

/* Returns only if it fails. With a `record_fd` of -1 the program makes a plain start. */
int nvl_program_exec(const struct nvl_program *program, const struct nvl_process *process, int record_fd,
		     struct nvl_error *err);
