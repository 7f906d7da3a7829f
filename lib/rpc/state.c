/* Keeping the configuration across restarts.
 *
 * A call of the state file that cannot be made, because its disk, its address or its RDMA device is missing,
 * waits: it stays in the file, and is made when its disk comes or at the next start. Only the control thread
 * is here. */
#include "rpc/method.h"

#include "rpc/state_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define ADD_NS "nvmf_subsystem_add_ns"
#define SET_LIMITS "bdev_set_qos_limit"
#define ADD_LISTENER "nvmf_subsystem_add_listener"
#define ADD_TRANSPORT "nvmf_create_transport"
#define SHOW_NS "nvmf_ns_add_host"
#define SET_ANA_STATE "nvmf_subsystem_listener_set_ana_state"
#define ADD_CLUSTER "bdev_rbd_register_cluster"
#define ADD_IMAGE "bdev_rbd_create"
#define ATTACH "bdev_nvme_attach_controller"

struct nvl_state {
	struct nvl_state_file file;
	struct json_object *waiting;
	bool existed, abandoned;
	bool ceph_is_silent;  /* so this round tries no further image */
	bool ceph_is_awaited; /* an image of this round got no answer */
	bool listeners_wait;
};

static struct json_object *member(struct json_object *object, const char *key, const char *inner_key)
{
	struct json_object *value = json_object_object_get(object, key);

	return inner_key ? json_object_object_get(value, inner_key) : value;
}

static const char *text_of(struct json_object *object, const char *key, const char *inner_key)
{
	struct json_object *value = member(object, key, inner_key);

	return value ? json_object_get_string(value) : "";
}

static bool is(struct json_object *call, const char *method)
{
	return !strcmp(text_of(call, "method", NULL), method);
}

static bool makes_disk(struct json_object *call)
{
	const char *method = text_of(call, "method", NULL);

	return is(call, ATTACH) || (!strncmp(method, "bdev_", 5) && strstr(method, "_create"));
}

/* Whether `call` would make the disk or drive of this name. An error disk is named after the one below it. */
static bool makes(struct json_object *call, const char *name)
{
	const char *lower = text_of(call, "params", "base_name");

	return makes_disk(call) && (*lower ? !strncmp(name, "EE_", 3) && !strcmp(name + 3, lower)
					   : !strcmp(name, text_of(call, "params", "name")));
}

/* The disk that a call builds on, or "". */
static const char *disk_needed_by(struct json_object *call)
{
	struct json_object *params = member(call, "params", NULL);

	if (is(call, SET_LIMITS))
		return text_of(params, "name", NULL);
	if (is(call, ADD_NS))
		return text_of(params, "namespace", "bdev_name");
	return text_of(params, member(params, "base_name", NULL) ? "base_name" : "base_bdev_name", NULL);
}

static bool concerns_listener(struct json_object *call)
{
	return is(call, ADD_LISTENER) || is(call, SET_ANA_STATE);
}

/* Fails with EAGAIN if only a disk or an address may be missing. */
static int make(struct nvl_rpc *rpc, struct json_object *entry, struct nvl_error *err)
{
	struct nvl_rpc_request request = { .method = text_of(entry, "method", NULL),
					   .params = member(entry, "params", NULL),
					   .waited = UINT64_MAX };
	struct nvl_call call = { .rpc = rpc,
				 .method = nvl_method_find(request.method),
				 .request = &request,
				 .is_restoring = true };

	if (!call.method)
		return nvl_fail(err, EINVAL, "%s: there is no method '%.100s'", rpc->state->file.path,
				request.method);
	if (call.method->flags & NVL_NOT_FROM_FILES)
		return 0;
	/* Its own calls would save half of the state, and change the list that is being walked. */
	if (call.method->flags & NVL_NOT_STATE && nvl_method_is_added(call.method))
		return nvl_fail(err, EINVAL, "%s: %s cannot be part of a state file; remove the call",
				rpc->state->file.path, request.method);

	if (is(entry, ADD_IMAGE) && rpc->state->ceph_is_silent)
		return nvl_fail(err, EAGAIN, "%s: " ADD_IMAGE ": Ceph has not answered for an earlier image",
				rpc->state->file.path);

	int code = nvl_call_run(&call);
	bool may_wait =
		call.is_decoded &&
		(makes_disk(entry) || is(entry, SET_LIMITS) || is(entry, ADD_NS) || is(entry, SHOW_NS) ||
		 concerns_listener(entry) ||
		 ((is(entry, ADD_TRANSPORT) || is(entry, ADD_CLUSTER)) && request.err.code != EINVAL));

	if (is(entry, ADD_IMAGE)) {
		rpc->state->ceph_is_silent = code == -ETIMEDOUT;
		rpc->state->ceph_is_awaited |= code == -ETIMEDOUT || code == -EALREADY;
	}
	json_object_put(request.result);
	return code ? nvl_fail(err, may_wait ? EAGAIN : EINVAL, "%s: %s: %s", rpc->state->file.path,
			       request.method, request.err.message)
		    : 0;
}

/* Makes the waiting calls that `due` chooses. One that fails waits on, if it may; otherwise it is the result.
 */
static int make_waiting(struct nvl_rpc *rpc, bool (*due)(struct nvl_rpc *, struct json_object *),
			struct nvl_error *err)
{
	struct json_object *calls = rpc->state->waiting, *left = json_object_new_array();
	int rc = left ? 0 : nvl_fail_no_memory(err);

	for (size_t i = 0; !rc && i < json_object_array_length(calls); i++) {
		struct json_object *call = json_object_array_get_idx(calls, i);
		bool tried = due(rpc, call);

		if (tried && !make(rpc, call, err))
			continue;
		if (tried && err->code != EAGAIN)
			rc = -EINVAL;
		else if (tried)
			nvl_warn("%s; the call stays in the state file", err->message);
		nvl_put(left, NULL, json_object_get(call));
	}
	if (!rc)
		rpc->state->waiting = left;
	json_object_put(rc ? left : calls);
	return rc;
}

static bool is_for_startup(NVL_UNUSED struct nvl_rpc *rpc, struct json_object *call)
{
	const struct nvl_method *method = nvl_method_find(text_of(call, "method", NULL));

	return !method || method->flags & NVL_AT_STARTUP;
}

static bool is_listener(NVL_UNUSED struct nvl_rpc *rpc, struct json_object *call)
{
	return concerns_listener(call);
}

static bool is_not_listener(struct nvl_rpc *rpc, struct json_object *call)
{
	return !is_listener(rpc, call);
}

static bool has_its_disk(struct nvl_rpc *rpc, struct json_object *call)
{
	if (!is(call, SHOW_NS))
		return nvl_target_find_bdev(rpc->target, disk_needed_by(call), NULL);

	struct nvl_subsystem *subsystem =
		nvl_subsystem_find(rpc->target->nvmf, text_of(call, "params", "nqn"));

	return subsystem &&
	       nvl_ns_find(subsystem, (uint32_t)json_object_get_int64(member(call, "params", "nsid")));
}

static void build_on_new_disks(struct nvl_rpc *rpc)
{
	struct nvl_error err;

	make_waiting(rpc, has_its_disk, &err);
}

/* Linux removes a disk that its target no longer lists, but holds its I/O while the target is away. */
static int listen_unless_disks_are_late(struct nvl_rpc *rpc, bool some_just_came, struct nvl_error *err)
{
	rpc->state->listeners_wait =
		rpc->state->ceph_is_awaited && (some_just_came || nvl_list_empty(&rpc->target->bdevs));
	return rpc->state->listeners_wait ? 0 : make_waiting(rpc, is_listener, err);
}

/* Only when its cause is another than the last time. */
static void log_retry(struct json_object *call, const struct nvl_error *err)
{
	const char *last = json_object_get_userdata(call);

	if (!last || strcmp(last, err->message) != 0)
		nvl_warn("%s; it is tried again", err->message);
	json_object_set_userdata(call, strdup(err->message), json_object_free_userdata);
}

bool nvl_state_retry_images(struct nvl_rpc *rpc, size_t *turn)
{
	struct nvl_state *state = rpc->state;
	bool some_wait = false, some_came = false;
	struct nvl_error err;

	state->ceph_is_silent = state->ceph_is_awaited = false;
	for (size_t left = json_object_array_length(state->waiting); left && !state->ceph_is_silent; left--) {
		size_t at = *turn % json_object_array_length(state->waiting);
		struct json_object *call = json_object_array_get_idx(state->waiting, at);
		bool is_image = is(call, ADD_IMAGE), came = is_image && !make(rpc, call, &err);

		if (came) {
			nvl_notice("bdev '%s' of the state file has come", text_of(call, "params", "name"));
			json_object_array_del_idx(state->waiting, at, 1);
		} else if (is_image) {
			log_retry(call, &err);
		}
		*turn = at + !came;
		some_came |= came;
		some_wait |= is_image && !came;
	}
	if (some_came)
		build_on_new_disks(rpc);
	if (state->listeners_wait)
		listen_unless_disks_are_late(rpc, some_came, &err);
	return some_wait;
}

static bool same(struct json_object *a, struct json_object *b, const char *key, const char *inner_key)
{
	return !strcmp(text_of(a, key, inner_key), text_of(b, key, inner_key));
}

static bool same_in_any_case(struct json_object *a, struct json_object *b, const char *key,
			     const char *inner_key)
{
	return !strcasecmp(text_of(a, key, inner_key), text_of(b, key, inner_key));
}

/* Whether `method` makes or removes what `waiting` would make, if the names agree. Controllers have names of
 * their own, a disk may be made again as another kind, and each kind has its own method to delete it. */
static bool concerns_kind(const char *method, struct json_object *waiting)
{
	const char *verb = strstr(method, "_delete");

	if (is(waiting, ATTACH))
		return !strcmp(method, ATTACH) || !strcmp(method, "bdev_nvme_detach_controller");
	if (verb)
		return !strncmp(method, text_of(waiting, "method", NULL), (size_t)(verb - method) + 1);
	return !strncmp(method, "bdev_", 5) && strstr(method, "_create");
}

/* A controller's disks have its name, an n and a number. */
static bool is_disk_of(const char *disk, const char *controller)
{
	size_t len = strlen(controller);

	return !strncmp(disk, controller, len) && disk[len] == 'n' && disk[len + 1] &&
	       !disk[len + 1 + strspn(disk + len + 1, "0123456789")];
}

static bool removes_disk(const char *method, struct json_object *params, const char *disk)
{
	const char *name = text_of(params, "name", NULL);

	if (!strcmp(method, "bdev_nvme_detach_controller"))
		return is_disk_of(disk, name);
	return !strncmp(method, "bdev_", 5) && strstr(method, "_delete") && !strcmp(name, disk);
}

/* A host that was to see a missing namespace must not come to see another with that ID. */
static bool hides_again(const char *method, struct json_object *params, struct json_object *showing)
{
	if (!strcmp(method, ADD_NS))
		return !strcmp(text_of(params, "namespace", "nsid"), text_of(showing, "nsid", NULL));
	if (!strcmp(method, "nvmf_ns_remove_host"))
		return same(params, showing, "nsid", NULL) && same(params, showing, "host", NULL);
	return !strcmp(method, "nvmf_subsystem_remove_ns") && same(params, showing, "nsid", NULL);
}

/* Whether a call from a client makes, or removes, the very thing that a waiting call would make. */
static bool supersedes(const char *method, struct json_object *params, struct json_object *waiting)
{
	struct json_object *its = member(waiting, "params", NULL);
	bool same_subsystem = member(its, "nqn", NULL) && same(params, its, "nqn", NULL);

	if (!strcmp(method, ADD_TRANSPORT))
		return is(waiting, ADD_TRANSPORT) && same_in_any_case(params, its, "trtype", NULL);
	if (!strcmp(method, "bdev_rbd_unregister_cluster"))
		return is(waiting, ADD_CLUSTER) && same(params, its, "name", NULL);
	if (!strcmp(method, "nvmf_delete_subsystem"))
		return same_subsystem;
	if (is(waiting, SHOW_NS))
		return same_subsystem && hides_again(method, params, its);
	if (!strcmp(method, "nvmf_subsystem_remove_ns"))
		return same_subsystem && is(waiting, ADD_NS) &&
		       !strcmp(text_of(params, "nsid", NULL), text_of(its, "namespace", "nsid"));
	if (!strcmp(method, ADD_NS))
		return same_subsystem && is(waiting, ADD_NS) && same(params, its, "namespace", "nsid");
	if (!strcmp(method, ADD_LISTENER) || !strcmp(method, "nvmf_subsystem_remove_listener"))
		return same_subsystem && concerns_listener(waiting) &&
		       same_in_any_case(params, its, "listen_address", "trtype") &&
		       same(params, its, "listen_address", "traddr") &&
		       same(params, its, "listen_address", "trsvcid");
	return concerns_kind(method, waiting) && makes(waiting, text_of(params, "name", NULL));
}

static bool forget_superseded(struct nvl_state *state, const char *method, struct json_object *params)
{
	size_t before = json_object_array_length(state->waiting);

	for (size_t i = before; i--;)
		if (supersedes(method, params, json_object_array_get_idx(state->waiting, i)))
			json_object_array_del_idx(state->waiting, i, 1);
	if (json_object_array_length(state->waiting) == before)
		return false;
	for (size_t i = json_object_array_length(state->waiting); i--;) {
		struct json_object *call = json_object_array_get_idx(state->waiting, i);

		if (is(call, SET_LIMITS) && removes_disk(method, params, disk_needed_by(call)))
			json_object_array_del_idx(state->waiting, i, 1);
	}
	return true;
}

static bool builds_on(struct json_object *user, struct json_object *maker)
{
	const char *disk = disk_needed_by(user);

	return is(maker, ATTACH) ? is_disk_of(disk, text_of(maker, "params", "name"))
				 : *disk && makes(maker, disk);
}

/* As with a disk that is there. What was left on top would take the next disk of that name, unasked. */
static int check_unused(struct nvl_state *state, const char *method, struct json_object *params,
			struct nvl_error *err)
{
	size_t count = json_object_array_length(state->waiting);

	for (size_t i = 0; i < count; i++) {
		struct json_object *maker = json_object_array_get_idx(state->waiting, i);

		if (!makes_disk(maker) || !supersedes(method, params, maker))
			continue;
		for (size_t j = 0; j < count; j++) {
			struct json_object *user = json_object_array_get_idx(state->waiting, j);

			if (builds_on(user, maker) && !is(user, SET_LIMITS))
				return nvl_fail(err, EBUSY,
						"bdev '%s' is missing, but the state file has it in use by "
						"%s %s; remove that first",
						disk_needed_by(user), text_of(user, "method", NULL),
						text_of(user, "params", is(user, ADD_NS) ? "nqn" : "name"));
		}
	}
	return 0;
}

static bool nsid_is_awaited(struct nvl_state *state, struct json_object *params)
{
	for (size_t i = 0; i < json_object_array_length(state->waiting); i++)
		if (supersedes(ADD_NS, params, json_object_array_get_idx(state->waiting, i)))
			return true;
	return false;
}

/* A namespace that is given no ID must not take that of one whose disk is missing. */
static void choose_nsid(struct nvl_rpc *rpc, struct json_object *params)
{
	struct json_object *ns = member(params, "namespace", NULL);
	struct nvl_subsystem *subsystem = nvl_subsystem_find(rpc->target->nvmf, text_of(params, "nqn", NULL));

	if (!subsystem || !json_object_array_length(rpc->state->waiting) ||
	    !json_object_is_type(ns, json_type_object) ||
	    (member(ns, "nsid", NULL) && strcmp(text_of(ns, "nsid", NULL), "0") != 0))
		return;
	for (uint32_t nsid = 1;; nsid++) {
		nvl_put_uint(ns, "nsid", nsid);
		if (!nvl_ns_find(subsystem, nsid) && !nvl_ns_find_draining(subsystem, nsid) &&
		    !nsid_is_awaited(rpc->state, params))
			return;
	}
}

static bool name_is_awaited(struct nvl_state *state, const char *name)
{
	for (size_t i = 0; i < json_object_array_length(state->waiting); i++)
		if (makes(json_object_array_get_idx(state->waiting, i), name))
			return true;
	return false;
}

/* Nor may a disk that is given no name take that of a missing disk, and with it its namespace. */
static void choose_name(struct nvl_rpc *rpc, const char *stem, struct json_object *params)
{
	char name[32];
	unsigned number = 0;

	if (!json_object_array_length(rpc->state->waiting) ||
	    !json_object_is_type(params, json_type_object) || *text_of(params, "name", NULL))
		return;
	do
		snprintf(name, sizeof(name), "%s%u", stem, number++);
	while (nvl_target_find_bdev(rpc->target, name, NULL) || name_is_awaited(rpc->state, name));
	nvl_put_text(params, "name", name);
}

/* Waiting listeners are matched by text. Theirs is numeric, and has the port that a client may leave out. */
static void spell_address(struct nvl_rpc *rpc, struct json_object *params)
{
	struct json_object *at = member(params, "listen_address", NULL);
	struct nvl_ip_port port;

	if (!at || !json_object_array_length(rpc->state->waiting))
		return;

	enum nvl_adrfam adrfam =
		strcasecmp(text_of(at, "adrfam", NULL), "ipv6") ? NVL_ADRFAM_ANY : NVL_ADRFAM_IPV6;
	const char *service = member(at, "trsvcid", NULL) ? text_of(at, "trsvcid", NULL) : NVL_DEFAULT_PORT;

	if (nvl_unlocked(rpc->target,
			 nvl_ip_resolve(adrfam, text_of(at, "traddr", NULL), service, &port, NULL)))
		return;
	nvl_put_text(at, "traddr", port.port.address.traddr);
	nvl_put_text(at, "trsvcid", port.port.address.trsvcid);
}

static int save(struct nvl_rpc *rpc, struct nvl_error *err)
{
	/* Half of a configuration file, or of a start, must not become the state. */
	if (rpc->file || rpc->state->abandoned)
		return 0;

	struct json_object *calls = nvl_config_all_calls(rpc);

	for (size_t i = 0; i < json_object_array_length(rpc->state->waiting); i++)
		nvl_put(calls, NULL, json_object_get(json_object_array_get_idx(rpc->state->waiting, i)));

	int rc = nvl_unlocked(rpc->target, nvl_state_file_write(&rpc->state->file, calls, err));

	json_object_put(calls);
	return rc;
}

static bool only_removes(const char *method)
{
	return strstr(method, "_delete") || strstr(method, "_remove_") || strstr(method, "_detach_") ||
	       strstr(method, "_unregister_");
}

int nvl_state_run_and_save(struct nvl_call *call)
{
	struct nvl_rpc *rpc = call->rpc;
	struct nvl_rpc_request *request = call->request;
	const char *method = call->method->name;
	struct nvl_error err;
	int rc =
		rpc->state->abandoned
			? nvl_fail(&request->err, EIO,
				   "the start failed, so the state file takes no changes; restart the daemon")
			: nvl_unlocked(rpc->target, nvl_state_file_prepare(&rpc->state->file, &request->err));

	if (rc) {
		nvl_error_prefix(&request->err, "nothing was changed: ");
		return rc;
	}
	if (rpc->target->started && !strcmp(method, ADD_NS))
		choose_nsid(rpc, request->params);
	if (!strcmp(method, "bdev_malloc_create"))
		choose_name(rpc, "Malloc", request->params);
	if (!strcmp(method, ADD_IMAGE))
		choose_name(rpc, "Ceph", request->params);

	int code = nvl_call_run(call);
	bool removes = only_removes(method) && call->is_decoded;
	bool was_missing = removes && (request->err.code == ENODEV || request->err.code == ENOENT);

	if (was_missing && check_unused(rpc->state, method, request->params, &request->err)) {
		was_missing = false;
		code = -EBUSY;
	}
	if (call->is_decoded)
		spell_address(rpc, request->params);
	if (rpc->target->started && (!code || (removes && code == -ETIMEDOUT) || was_missing) &&
	    forget_superseded(rpc->state, method, request->params) && was_missing && code) {
		request->result = json_object_new_boolean(true);
		code = 0;
	}
	if (!code && rpc->target->started && !strncmp(method, "bdev_", 5))
		build_on_new_disks(rpc);
	if (!code && !strcmp(method, ADD_TRANSPORT))
		make_waiting(rpc, is_listener, &err);
	rc = save(rpc, &err); /* a removal that is still draining has changed the state too */
	if (!rc || code)
		return code;
	return nvl_fail(&request->err, -rc, "the change is made, but a restart would lose it: %s",
			err.message);
}

int nvl_state_restore(struct nvl_rpc *rpc, struct nvl_error *err)
{
	int rc = make_waiting(rpc, is_not_listener, err);

	if (!rc)
		rc = listen_unless_disks_are_late(rpc, false, err);
	if (rc)
		return rc;
	if (rpc->state->listeners_wait)
		nvl_warn("the listeners open once Ceph answers, so that hosts keep their disks");
	rpc->target->disks_came = build_on_new_disks;
	for (size_t i = 0; i < json_object_array_length(rpc->state->waiting); i++)
		if (NVL_WITH_RBD && is(json_object_array_get_idx(rpc->state->waiting, i), ADD_IMAGE))
			nvl_retries_start(rpc);
	return 0;
}

int nvl_state_end_start(struct nvl_rpc *rpc, int outcome, struct nvl_error *err)
{
	rpc->state->abandoned = outcome != 0;

	int rc = outcome ? outcome : save(rpc, err);

	if (!rc || outcome || !rpc->state->existed)
		return rc;
	/* The file still says what is served, and a full file system is no reason to keep hosts waiting. */
	nvl_warn("%s; serving what it holds, and refusing changes until it can be written", err->message);
	return 0;
}

int nvl_rpc_use_state_file(struct nvl_rpc *rpc, const char *path, bool *found, struct nvl_error *err)
{
	struct nvl_state *state = calloc(1, sizeof(*state));
	int rc = state ? nvl_state_file_open(&state->file, path, &state->waiting, err)
		       : nvl_fail_no_memory(err);

	if (rc) {
		free(state);
		return rc;
	}
	*found = state->existed = state->waiting != NULL;
	if (!*found)
		state->waiting = json_object_new_array();
	rpc->state = state;
	return state->waiting ? make_waiting(rpc, is_for_startup, err) : nvl_fail_no_memory(err);
}

const char *nvl_state_path(const struct nvl_state *state)
{
	return state->file.path;
}

void nvl_state_free(struct nvl_state *state)
{
	if (!state)
		return;
	nvl_state_file_close(&state->file);
	json_object_put(state->waiting);
	free(state);
}
