/* Leading an upgrade, in the old program and in the new one. target/handover.h lists the steps. Private to
 * lib/rpc and lib/api. */
#pragma once

#include "env/keeper.h"
#include "env/program.h"
#include "rpc/method.h"

#define NVL_VERSION_SIZE 64

/* What a program has that has opted in. */
struct nvl_upgrader {
	struct nvl_process process;
	struct nvl_record *record; /* of the previous program, until this one has taken over */
	struct nvl_keeper keeper;  /* of the previous program's memory */
	bool had_hugepages;
	pthread_mutex_t lock; /* held while an upgrade uses the servers, which a stop would free */
};

/* It also opens the record that a previous program may have left. */
int nvl_upgrader_new(const struct nvl_process *process, struct nvl_upgrader **out, struct nvl_error *err);
/* `upgrader` may be NULL for these two. The first waits for an upgrade to notice that the target is stopping.
 */
void nvl_upgrader_await(struct nvl_upgrader *upgrader);
void nvl_upgrader_free(struct nvl_upgrader *upgrader);

/* The old program. This is framework_upgrade, so it returns only if the upgrade is called off. An empty
 * `path` stands for the program's own. */
int nvl_upgrade(struct nvl_call *call, const char *path);

/* The check. The first asks `program` whether it can take over a target with the configuration `state`, and
 * gives its version. The second is the answer, in that program. */
int nvl_upgrade_ask_program(struct nvl_rpc *rpc, const struct nvl_program *program, const char *state,
			    char version[NVL_VERSION_SIZE], struct nvl_error *err);
int nvl_upgrade_answer_check(struct nvl_error *err);

/* The new program. The second is for the control thread. */
int nvl_upgrader_inherit_rpc(struct nvl_rpc *rpc, const char *allowed, struct nvl_error *err);
int nvl_take_over(struct nvl_rpc *rpc, struct nvl_error *err);
/* Gives the record up for the reason in `err`, and executes this program again. `server` may be NULL. It
 * returns only if that fails too. */
void nvl_upgrader_start_afresh(struct nvl_upgrader *upgrader, struct nvl_rpc_server *server,
			       const struct nvl_error *err);

/* What calls have set that is no part of the configuration: the log's levels, uploads and so on. */
void nvl_session_save(const struct nvl_rpc *rpc, struct nvl_writer *writer);
int nvl_session_restore(struct nvl_rpc *rpc, struct nvl_reader saved, struct nvl_error *err);
