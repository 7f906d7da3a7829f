/* The typed calls: which method each one is, and which parameters its fields are. */
#include "api/call.h"

#define ADD_LISTENER "nvmf_subsystem_add_listener"

/* clang-format off */
#define FIELDS(...) .fields = (const struct nvl_api_field[]){ __VA_ARGS__, { .name = NULL } }
#define ARGUMENT(variable) { .name = #variable, .text = (variable) }
#define TEXT(field) { .name = #field, .text = config.field }
#define NUMBER(field) { .name = #field, .number = config.field }
#define TRTYPE { .name = "trtype", .text = config.trtype, .dflt = "tcp" }
/* clang-format on */

static int copy_config(void *ours, size_t size, const void *theirs, struct nvl_error *err)
{
	return theirs ? nvl_api_copy_opts(ours, size, theirs, err) : nvl_fail(err, EINVAL, "config is NULL");
}

int nvl_create_transport(struct nvl_target *target, const struct nvl_transport_config *theirs,
			 struct nvl_error *err)
{
	struct nvl_transport_config config = { 0 };
	int rc = theirs ? copy_config(&config, sizeof(config), theirs, err) : 0;
	struct nvl_api_call call = {
		.method = "nvmf_create_transport",
		FIELDS(TRTYPE, NUMBER(max_queue_depth), NUMBER(max_io_qpairs_per_ctrlr), NUMBER(max_io_size),
		       NUMBER(in_capsule_data_size)),
		.options = config.options,
	};

	return rc ? rc : nvl_api_call(target, &call, err);
}

int nvl_create_disk(struct nvl_target *target, const struct nvl_disk_config *theirs, struct nvl_error *err)
{
	struct nvl_disk_config config = { 0 };
	int rc = copy_config(&config, sizeof(config), theirs, err);
	struct nvl_api_field base = { "base_bdev_name", "base_name", config.base_bdev_name };
	struct nvl_api_call call = {
		.kind_to_create = config.kind,
		FIELDS(TEXT(name), TEXT(uuid), TEXT(filename), base, NUMBER(num_blocks), NUMBER(block_size),
		       NUMBER(readonly)),
		.options = config.options,
	};

	if (!rc && !config.kind)
		return nvl_fail(err, EINVAL, "kind is NULL; give one such as \"malloc\" or \"aio\"");
	return rc ? rc : nvl_api_call(target, &call, err);
}

int nvl_delete_disk(struct nvl_target *target, const char *name, struct nvl_error *err)
{
	struct nvl_api_call call = { .disk_to_delete = name, FIELDS(ARGUMENT(name)) };

	return name ? nvl_api_call(target, &call, err) : nvl_fail(err, EINVAL, "name is NULL");
}

int nvl_attach_controller(struct nvl_target *target, const struct nvl_controller_config *theirs,
			  struct nvl_error *err)
{
	struct nvl_controller_config config = { 0 };
	int rc = copy_config(&config, sizeof(config), theirs, err);
	struct nvl_api_call call = {
		.method = "bdev_nvme_attach_controller",
		FIELDS(TEXT(name), TEXT(trtype), TEXT(traddr), TEXT(trsvcid), TEXT(subnqn), TEXT(hostnqn)),
		.options = config.options,
	};

	return rc ? rc : nvl_api_call(target, &call, err);
}

int nvl_detach_controller(struct nvl_target *target, const char *name, struct nvl_error *err)
{
	struct nvl_api_call call = { .method = "bdev_nvme_detach_controller", FIELDS(ARGUMENT(name)) };

	return nvl_api_call(target, &call, err);
}

int nvl_create_subsystem(struct nvl_target *target, const struct nvl_subsystem_config *theirs,
			 struct nvl_error *err)
{
	struct nvl_subsystem_config config = { 0 };
	int rc = copy_config(&config, sizeof(config), theirs, err);
	struct nvl_api_call call = {
		.method = "nvmf_create_subsystem",
		FIELDS(TEXT(nqn), TEXT(serial_number), TEXT(model_number), NUMBER(max_namespaces),
		       NUMBER(allow_any_host)),
		.options = config.options,
	};

	return rc ? rc : nvl_api_call(target, &call, err);
}

int nvl_delete_subsystem(struct nvl_target *target, const char *nqn, struct nvl_error *err)
{
	struct nvl_api_call call = { .method = "nvmf_delete_subsystem", FIELDS(ARGUMENT(nqn)) };

	return nvl_api_call(target, &call, err);
}

int nvl_add_namespace(struct nvl_target *target, const char *nqn, const struct nvl_namespace_config *theirs,
		      uint32_t *nsid, struct nvl_error *err)
{
	struct nvl_namespace_config config = { 0 };
	int rc = copy_config(&config, sizeof(config), theirs, err);
	struct nvl_api_call call = {
		.method = "nvmf_subsystem_add_ns",
		FIELDS(ARGUMENT(nqn), TEXT(bdev_name), TEXT(uuid), NUMBER(nsid)),
		.options = config.options,
		.result_number = nsid,
	};

	return rc ? rc : nvl_api_call(target, &call, err);
}

int nvl_remove_namespace(struct nvl_target *target, const char *nqn, uint32_t nsid, struct nvl_error *err)
{
	struct nvl_api_field id = { .name = "nsid", .number = nsid, .dflt = "0" };
	struct nvl_api_call call = { .method = "nvmf_subsystem_remove_ns", FIELDS(ARGUMENT(nqn), id) };

	return nvl_api_call(target, &call, err);
}

static int on_listener(struct nvl_target *target, const char *method, const char *nqn,
		       const struct nvl_listener_config *theirs, struct nvl_error *err)
{
	struct nvl_listener_config config = { 0 };
	int rc = copy_config(&config, sizeof(config), theirs, err);
	struct nvl_api_call call = {
		.method = method,
		FIELDS(ARGUMENT(nqn), TRTYPE, TEXT(traddr), TEXT(trsvcid)),
		.options = config.options,
		.also_known_to = ADD_LISTENER,
	};

	return rc ? rc : nvl_api_call(target, &call, err);
}

int nvl_add_listener(struct nvl_target *target, const char *nqn, const struct nvl_listener_config *config,
		     struct nvl_error *err)
{
	return on_listener(target, ADD_LISTENER, nqn, config, err);
}

int nvl_remove_listener(struct nvl_target *target, const char *nqn, const struct nvl_listener_config *config,
			struct nvl_error *err)
{
	return on_listener(target, "nvmf_subsystem_remove_listener", nqn, config, err);
}

int nvl_allow_host(struct nvl_target *target, const char *nqn, const char *host, struct nvl_error *err)
{
	struct nvl_api_call call = { .method = "nvmf_subsystem_add_host",
				     FIELDS(ARGUMENT(nqn), ARGUMENT(host)) };

	return nvl_api_call(target, &call, err);
}

int nvl_remove_host(struct nvl_target *target, const char *nqn, const char *host, struct nvl_error *err)
{
	struct nvl_api_call call = { .method = "nvmf_subsystem_remove_host",
				     FIELDS(ARGUMENT(nqn), ARGUMENT(host)) };

	return nvl_api_call(target, &call, err);
}

int nvl_allow_any_host(struct nvl_target *target, const char *nqn, bool allow, struct nvl_error *err)
{
	struct nvl_api_field any = { .name = "allow_any_host", .number = allow, .dflt = "false" };
	struct nvl_api_call call = { .method = "nvmf_subsystem_allow_any_host", FIELDS(ARGUMENT(nqn), any) };

	return nvl_api_call(target, &call, err);
}
