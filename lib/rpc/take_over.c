/* The new program's half of an upgrade. */
#include "rpc/upgrade.h"

#include "config/handover.h"
#include "config/retry.h"
#include "config/state_file.h"
#include "env/pins.h"
#include "metrics/metrics.h"
#include "nvmf/handover.h"
#include "rpc/config_file.h"
#include "target/handover.h"
#include "util/clock.h"
#include "util/text.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

static struct nvl_reader section(const struct nvl_upgrader *upgrader, const char *name)
{
	return nvl_saved(nvl_handover_root(upgrader->record), name);
}

/* Nothing is closed in order first, since the disks may be only half taken over. What the exec leaves is what
 * a crash would leave. */
void nvl_upgrader_start_afresh(struct nvl_upgrader *upgrader, struct nvl_rpc_server *server,
			       const struct nvl_error *err)
{
	struct nvl_rpc_request outcome = { .err = *err, .reason = "restarted" };
	struct nvl_program program;
	struct nvl_error failure;

	nvl_error_prefix(
		&outcome.err,
		"the new program could not take over, so it starts afresh and hosts must reconnect: ");
	nvl_log(NVL_LOG_ERROR, "%s", outcome.err.message);
	if (server)
		nvl_rpc_server_answer_upgrade(server, NVL_RPC_INTERNAL_ERROR, &outcome);
	nvl_keeper_reap(&upgrader->keeper);
	/* A damaged record does not say which descriptors have come with it. */
	close_range(STDERR_FILENO + 1, ~0U, CLOSE_RANGE_CLOEXEC);
	if (!nvl_program_open(&program, "/proc/self/exe", &failure))
		nvl_program_exec(&program, &upgrader->process, -1, &failure);
	nvl_program_close(&program);
	nvl_log(NVL_LOG_ERROR, "%s", failure.message);
}

static void inherit_process(struct nvl_upgrader *upgrader)
{
	struct nvl_reader upgrade = section(upgrader, "upgrade");

	upgrader->keeper.pid = (pid_t)nvl_saved_uint(upgrade, "keeper_pid", INT32_MAX);
	upgrader->keeper.fd = nvl_saved_fd(upgrade, "keeper_pipe");
	nvl_keeper_dismiss(&upgrader->keeper);
	nvl_pins_drop_inherited(nvl_saved_fd(upgrade, "pins"));
	upgrader->had_hugepages = nvl_saved_bool(upgrade, "had_hugepages");
	NVL_TEXT_COPY(upgrader->process.path, nvl_saved_text(upgrade, "own_path", PATH_MAX));
	nvl_process_set_name(nvl_saved_text(upgrade, "process_name", 16));
}

int nvl_upgrader_new(const struct nvl_process *process, struct nvl_upgrader **out, struct nvl_error *err)
{
	struct nvl_upgrader *upgrader = malloc(sizeof(*upgrader));

	if (!upgrader)
		return nvl_fail_no_memory(err);
	*upgrader = (struct nvl_upgrader){ .process = *process, .lock = PTHREAD_MUTEX_INITIALIZER };
	nvl_process_observe(&upgrader->process);

	int fd = nvl_process_inherited_record(&upgrader->process);
	int rc = fd < 0 ? 0 : nvl_handover_open(fd, &upgrader->record, err);

	if (rc) {
		nvl_upgrader_start_afresh(upgrader, NULL, err);
		free(upgrader);
		return rc;
	}
	if (upgrader->record)
		inherit_process(upgrader);
	*out = upgrader;
	return 0;
}

void nvl_upgrader_await(struct nvl_upgrader *upgrader)
{
	if (!upgrader)
		return;
	pthread_mutex_lock(&upgrader->lock);
	pthread_mutex_unlock(&upgrader->lock);
}

void nvl_upgrader_free(struct nvl_upgrader *upgrader)
{
	if (upgrader)
		nvl_handover_close(upgrader->record);
	free(upgrader);
}

int nvl_upgrader_inherit_rpc(struct nvl_rpc *rpc, const char *allowed, struct nvl_error *err)
{
	struct nvl_reader saved = section(rpc->upgrader, "rpc");

	return saved.member ? nvl_rpc_listen_on(rpc, saved, allowed, err) : 0;
}

static int check_undamaged(const struct nvl_upgrader *upgrader, struct nvl_error *err)
{
	return nvl_handover_is_damaged(upgrader->record)
		       ? nvl_fail(err, EBADMSG, "the handover record is damaged")
		       : 0;
}

static int restore_table(struct nvl_rpc *rpc, struct nvl_error *err)
{
	struct nvl_reader state_file = section(rpc->upgrader, "state_file");
	const char *state = nvl_saved_text(section(rpc->upgrader, "config"), "state", SIZE_MAX);
	int rc = nvl_session_restore(rpc, section(rpc->upgrader, "session"), err);

	if (!rc && state_file.member)
		rc = nvl_state_file_inherit(state_file, state, &rpc->config->state, err);
	if (rc)
		return rc;

	struct nvl_config_file *file = nvl_config_file_new("the configuration", strdup(state), strlen(state));

	return file ? nvl_config_file_restore(rpc, file, err) : nvl_fail_no_memory(err);
}

/* Hosts that cannot be carried over reconnect. That is no reason to give up the disks and the configuration.
 */
static void restore_hosts(struct nvl_rpc *rpc, struct json_object *result)
{
	struct nvl_reader nvmf = section(rpc->upgrader, "nvmf"),
			  connections = section(rpc->upgrader, "connections");
	bool is_damaged = false;
	struct nvl_error err;

	nvmf.is_damaged = connections.is_damaged = &is_damaged;

	int rc = nvl_nvmf_restore(rpc->target->nvmf, nvmf, &err);

	if (!rc && is_damaged)
		rc = nvl_fail(&err, EBADMSG, "the handover record is damaged");
	if (!rc)
		rc = nvl_target_restore_connections(rpc->target, connections, &err);
	if (!rc)
		return;
	nvl_error_prefix(&err, "hosts must reconnect: ");
	nvl_log(NVL_LOG_ERROR, "%s", err.message);
	nvl_put_text(result, "warning", err.message);
}

static int start_serving(struct nvl_rpc *rpc, struct json_object *result, struct nvl_error *err)
{
	struct nvl_target *target = rpc->target;
	struct nvl_config *config = rpc->config;
	struct nvl_reader disks = section(rpc->upgrader, "disks");

	config->is_starting = true;
	nvl_config_hold_connections(config, true);

	int rc = nvl_target_inherit_disks(target, disks, err);

	rc = rc ?: nvl_target_inherit_listeners(target, section(rpc->upgrader, "connections"), err);
	rc = rc ?: nvl_target_start_serving(target, err);
	if (rc)
		return rc;
	nvl_config_restore(config, section(rpc->upgrader, "config"));
	nvl_target_keep_control(target, true);
	rc = nvl_config_start(config, err);
	rc = rc ?: nvl_target_restore_disks(target, disks, err);
	rc = rc ?: check_undamaged(rpc->upgrader, err);
	if (!rc) {
		restore_hosts(rpc, result);
		nvl_target_resume_connections(target);
		nvl_nvmf_resume(target->nvmf);
		nvl_config_hold_connections(config, false);
	}
	nvl_target_keep_control(target, false);
	return rc;
}

static int await_start(struct nvl_rpc *rpc, struct nvl_error *err)
{
	nvl_config_restore(rpc->config, section(rpc->upgrader, "config"));
	if (rpc->config->state)
		rpc->config->state->is_paused = rpc->file;
	return check_undamaged(rpc->upgrader, err);
}

static void put_closed(struct json_object *result)
{
	const struct nvl_closed_connection *closed;

	nvl_put_uint(result, "closed_count", nvl_closed_count());

	struct json_object *rows = nvl_put_array(result, "closed");

	for (size_t i = 0; (closed = nvl_closed_at(i)); i++) {
		struct json_object *row = nvl_put_object(rows, NULL);

		nvl_put_text(row, "trtype", closed->transport);
		nvl_put_text(row, "peer", closed->peer);
		nvl_put_text(row, "hostnqn", closed->hostnqn);
		nvl_put_text(row, "nqn", closed->subnqn);
		nvl_put_text(row, "reason", closed->reason);
	}
}

static void report(struct nvl_reader upgrade, struct json_object *result)
{
	const char *old_version = nvl_saved_text(upgrade, "old_version", NVL_VERSION_SIZE);
	uint64_t now = nvl_clock_now(),
		 pause = now - NVL_MIN(now, nvl_saved_uint(upgrade, "paused_at", UINT64_MAX));

	nvl_put_text(result, "old_version", old_version);
	nvl_put_text(result, "new_version", NVL_VERSION);
	nvl_put_text(result, "path", nvl_saved_text(upgrade, "path", PATH_MAX));
	nvl_put_uint(result, "pause_us", pause / USEC);
	put_closed(result);
	nvl_notice("took over from nvlane %s after a pause of %.1f ms; %zu connections had to be closed",
		   old_version, (double)pause / MSEC, nvl_closed_count());
}

/* Hosts are served by now, so a failure here is only logged. */
static void finish(struct nvl_rpc *rpc)
{
	struct nvl_target *target = rpc->target;
	struct nvl_reader metrics = section(rpc->upgrader, "metrics");
	struct nvl_error err;

	if (metrics.member && nvl_metrics_inherit(target, metrics, &target->metrics, &err))
		nvl_log(NVL_LOG_ERROR, "%s", err.message);
	nvl_handover_close(rpc->upgrader->record);
	rpc->upgrader->record = NULL;
	if (!target->started)
		return;
	rpc->has_restored = true;
	nvl_rpc_end_start(rpc, 0, &err);
}

int nvl_take_over(struct nvl_rpc *rpc, struct nvl_error *err)
{
	struct nvl_reader upgrade = section(rpc->upgrader, "upgrade");
	struct nvl_rpc_request outcome = { .result = json_object_new_object() };

	nvl_closed_restore(upgrade);

	int rc = restore_table(rpc, err);

	if (!rc)
		rc = nvl_saved_bool(upgrade, "has_started") ? start_serving(rpc, outcome.result, err)
							    : await_start(rpc, err);
	if (rc) {
		json_object_put(outcome.result);
		nvl_upgrader_start_afresh(rpc->upgrader, rpc->server, err);
		return rc;
	}
	report(upgrade, outcome.result);
	finish(rpc);
	nvl_keeper_reap(&rpc->upgrader->keeper);
	if (rpc->server)
		nvl_rpc_server_answer_upgrade(rpc->server, 0, &outcome);
	else
		json_object_put(outcome.result);
	return 0;
}
