/* The old program's half of an upgrade. Each function does one step, calls the next, and undoes its step if
 * that returns. */
#include "rpc/upgrade.h"

#include "config/handover.h"
#include "config/record.h"
#include "config/state_file.h"
#include "env/pins.h"
#include "metrics/metrics.h"
#include "nvmf/handover.h"
#include "reactor/parking.h"
#include "target/handover.h"
#include "util/clock.h"

#include <stdlib.h>
#include <unistd.h>

#define CHANGES_PAUSE (2 * MSEC)
/* A thread may sleep in the kernel for a moment just when the disks have used up all the patience. */
#define THREADS_PATIENCE (1 * SEC)

struct upgrade {
	struct nvl_call *call;
	struct nvl_rpc *rpc;
	struct nvl_target *target;
	struct nvl_error *err;
	struct nvl_program program;
	struct nvl_writer *writer;
	uint64_t paused_at;
	struct nvl_keeper keeper;
	struct nvl_parking parking;
};

static int check_not_stopping(const struct upgrade *upgrade)
{
	return nvl_load(upgrade->target->stopping)
		       ? nvl_fail(upgrade->err, ECANCELED, "the target is stopping")
		       : 0;
}

static void save_served(struct upgrade *upgrade)
{
	struct nvl_writer *writer = upgrade->writer;

	nvl_save_object(writer, "disks");
	nvl_target_save_disks(upgrade->target, writer);
	nvl_save_end(writer);
	nvl_save_object(writer, "nvmf");
	nvl_nvmf_save(upgrade->target->nvmf, writer);
	nvl_save_end(writer);
	nvl_save_object(writer, "connections");
	nvl_target_save_connections(upgrade->target, writer);
	nvl_save_end(writer);
}

static void save_upgrade(struct upgrade *upgrade)
{
	struct nvl_writer *writer = upgrade->writer;
	char name[16];

	nvl_process_get_name(name);
	nvl_save_object(writer, "upgrade");
	nvl_save_text(writer, "old_version", NVL_VERSION);
	nvl_save_text(writer, "path", upgrade->program.path);
	nvl_save_fd(writer, "program", upgrade->program.fd); /* a script is read through it */
	nvl_save_text(writer, "own_path", upgrade->rpc->upgrader->process.path);
	nvl_save_text(writer, "process_name", name);
	nvl_save_bool(writer, "has_started", upgrade->target->started);
	nvl_save_uint(writer, "paused_at", upgrade->paused_at);
	nvl_save_bool(writer, "had_hugepages", nvl_env_has_hugepages() && !nvl_env_has_hugepage_heap());
	nvl_save_fd(writer, "pins", nvl_pins_descriptor());
	if (upgrade->keeper.pid) {
		nvl_save_uint(writer, "keeper_pid", (uint64_t)upgrade->keeper.pid);
		nvl_save_fd(writer, "keeper_pipe", upgrade->keeper.fd);
	}
	nvl_closed_save(writer);
	nvl_save_end(writer);
}

static int save_and_exec(struct upgrade *upgrade)
{
	struct nvl_writer *writer = upgrade->writer;

	if (upgrade->target->started)
		save_served(upgrade);
	nvl_save_object(writer, "session");
	nvl_session_save(upgrade->rpc, writer);
	nvl_save_end(writer);
	save_upgrade(upgrade);

	int record_fd = nvl_writer_finish(writer, upgrade->err);
	int rc = record_fd < 0 ? record_fd : check_not_stopping(upgrade);

	if (rc)
		return rc;
	/* DPDK, for one, opens its descriptors without the flag. */
	close_range(STDERR_FILENO + 1, ~0U, CLOSE_RANGE_CLOEXEC);
	nvl_writer_bequeath(writer, true);
	rc = nvl_program_exec(&upgrade->program, &upgrade->rpc->upgrader->process, record_fd, upgrade->err);
	nvl_writer_bequeath(writer, false);
	return rc;
}

static int park_reactors(struct upgrade *upgrade)
{
	nvl_reactors_park(&upgrade->target->reactors, &upgrade->parking);
	/* An abandoned attempt may have begun an I/O. Without a keeper, the exec waits for it. */
	for (unsigned i = 0; i < upgrade->target->reactors.count; i++)
		if (upgrade->target->reactors.at[i]->disk_ios)
			nvl_keeper_reap(&upgrade->keeper);

	int rc = save_and_exec(upgrade);

	nvl_reactors_unpark(&upgrade->target->reactors, &upgrade->parking);
	return rc;
}

static int await_threads(struct upgrade *upgrade)
{
	return nvl_process_await_threads(
		NVL_MAX(upgrade->paused_at + NVL_UPGRADE_PATIENCE, nvl_clock_now() + THREADS_PATIENCE),
		upgrade->err);
}

static int pause_hosts(struct upgrade *upgrade)
{
	struct nvl_target *target = upgrade->target;

	upgrade->paused_at = nvl_clock_now();
	if (!target->started)
		return await_threads(upgrade) ?: park_reactors(upgrade);
	nvl_target_pause_connections(target);

	int rc = nvl_nvmf_pause(target->nvmf, NVL_UPGRADE_PATIENCE, upgrade->err);

	rc = rc ?: nvl_target_pause_disks(target, upgrade->paused_at + NVL_UPGRADE_PATIENCE, upgrade->err);
	rc = rc ?: await_threads(upgrade);
	if (rc)
		return rc;
	nvl_target_freeze_connections(target);
	return park_reactors(upgrade);
}

static void hold_servers(struct upgrade *upgrade, bool hold)
{
	if (upgrade->target->metrics)
		nvl_metrics_hold(upgrade->target->metrics, hold);
	if (upgrade->rpc->server)
		nvl_rpc_server_hold(upgrade->rpc->server, hold);
}

static int hand_over_servers(struct upgrade *upgrade)
{
	struct nvl_writer *writer = upgrade->writer;

	nvl_unlocked(upgrade->target, (hold_servers(upgrade, true), 0));
	if (upgrade->rpc->server) {
		nvl_save_object(writer, "rpc");
		nvl_rpc_server_save(upgrade->rpc->server, upgrade->call->request, writer);
		nvl_save_end(writer);
	}
	if (upgrade->target->metrics) {
		nvl_save_object(writer, "metrics");
		nvl_metrics_save(upgrade->target->metrics, writer);
		nvl_save_end(writer);
	}

	int rc = pause_hosts(upgrade);

	hold_servers(upgrade, false);
	return rc;
}

static int prepare_hosts(struct upgrade *upgrade)
{
	struct nvl_target *target = upgrade->target;

	nvl_closed_forget();
	if (!target->started)
		return hand_over_servers(upgrade);

	int rc = nvl_target_check_reservation_files(target, upgrade->err);

	rc = rc ?: nvl_target_prepare_disks(target, upgrade->err);
	rc = rc ?: nvl_target_hold_connections(target, upgrade->err);
	rc = rc ?: hand_over_servers(upgrade);
	nvl_target_resume_disks(target);
	nvl_target_resume_connections(target);
	nvl_nvmf_resume(target->nvmf);
	return rc;
}

static void save_configuration(struct upgrade *upgrade, const char *state)
{
	const struct nvl_config *config = upgrade->rpc->config;
	struct nvl_writer *writer = upgrade->writer;

	nvl_save_object(writer, "config");
	nvl_save_text(writer, "state", state);
	nvl_config_save(config, writer);
	nvl_save_end(writer);
	if (!config->state)
		return;
	nvl_save_object(writer, "state_file");
	nvl_state_file_save(config->state, writer);
	nvl_save_end(writer);
}

static int begin_record(struct upgrade *upgrade, const char *state)
{
	pthread_mutex_t *lock = &upgrade->rpc->upgrader->lock;
	int rc = nvl_writer_new(&upgrade->writer, upgrade->err);

	if (rc)
		return rc;
	save_configuration(upgrade, state);
	nvl_unlocked(upgrade->target, pthread_mutex_lock(lock));
	nvl_keeper_start(&upgrade->keeper);
	rc = check_not_stopping(upgrade) ?: prepare_hosts(upgrade);
	pthread_mutex_unlock(lock);
	nvl_keeper_reap(&upgrade->keeper);
	nvl_writer_free(upgrade->writer);
	return rc;
}

static int check_program(struct upgrade *upgrade)
{
	char *state = nvl_record_all(upgrade->rpc->config), version[NVL_VERSION_SIZE];

	if (!state)
		return nvl_fail_no_memory(upgrade->err);

	int rc = nvl_upgrade_ask_program(upgrade->rpc, &upgrade->program, state, version, upgrade->err);

	if (rc) {
		upgrade->call->change.reason = "program_refused";
	} else {
		nvl_notice("upgrading to nvlane %s, %s", version, upgrade->program.path);
		rc = begin_record(upgrade, state);
	}
	nvl_wipe(state, strlen(state)); /* a Ceph key can be in it */
	free(state);
	return rc;
}

/* Changes that have yielded get the time to end. No new one begins meanwhile. */
static int await_changes(struct upgrade *upgrade)
{
	struct nvl_config *config = upgrade->rpc->config;
	uint64_t deadline = nvl_clock_now() + NVL_UPGRADE_PATIENCE;
	const struct nvl_object *object;
	char name[NVL_ID_SIZE];

	while ((object = nvl_config_find_unsettled(config)) || upgrade->rpc->calls_running > 1) {
		if (nvl_clock_now() < deadline) {
			nvl_target_sleep(upgrade->target, CHANGES_PAUSE);
			continue;
		}
		if (!object)
			return nvl_fail(upgrade->err, EBUSY,
					"another call is still running; repeat this one later");
		return nvl_fail(upgrade->err, EBUSY, "%s '%s' is still %s; repeat the call later",
				nvl_families[object->kind->family].name,
				nvl_id_show(object->name->text, name),
				object->state == NVL_OBJECT_DRAINING ? "draining" : "being changed");
	}
	return 0;
}

static int stop_changes(struct upgrade *upgrade, const char *path)
{
	struct nvl_target *target = upgrade->target;
	int rc = nvl_unlocked(target, nvl_program_open(&upgrade->program, path, upgrade->err));

	if (rc) {
		upgrade->call->change.reason = "program_refused";
		return rc;
	}
	upgrade->rpc->is_upgrading = true;
	rc = await_changes(upgrade);
	if (!rc) {
		nvl_target_keep_control(target, true);
		rc = check_program(upgrade);
		nvl_target_keep_control(target, false);
	}
	upgrade->rpc->is_upgrading = false;
	nvl_program_close(&upgrade->program);
	return rc;
}

static int check_call(struct nvl_call *call, const char *path)
{
	if (!call->rpc->upgrader)
		return nvl_fail(
			call->err, EPERM,
			"the program that embeds this target cannot be replaced while it runs; restart "
			"it, or have it set upgrade_argv");
	if (*path && *path != '/')
		return nvl_refuse(&call->change, "path", EINVAL, "path '%s' must be absolute", path);
	if (!nvl_target_can_yield(call->target))
		return nvl_fail(call->err, EDEADLK,
				"framework_upgrade cannot be called inside another method");
	if (call->rpc->upgrader->record || call->rpc->start_failed)
		return nvl_fail(call->err, EPERM, "the start has not succeeded; restart the daemon instead");
	return 0;
}

int nvl_upgrade(struct nvl_call *call, const char *path)
{
	int rc = check_call(call, path);

	if (rc)
		return rc;

	struct upgrade *upgrade = calloc(1, sizeof(*upgrade));

	if (!upgrade)
		return nvl_fail_no_memory(call->err);
	upgrade->call = call;
	upgrade->rpc = call->rpc;
	upgrade->target = call->target;
	upgrade->err = call->err;
	rc = stop_changes(upgrade, *path ? path : call->rpc->upgrader->process.path);
	free(upgrade);
	nvl_error_prefix(call->err, "the upgrade is called off: ");
	nvl_warn("%s", call->err->message);
	return rc;
}
