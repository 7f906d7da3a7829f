#include "rpc/method.h"

static struct nvl_sock_config *config_of(struct nvl_call *call)
{
	return &call->target->settings.sockets;
}

static enum nvl_sock_kind kind_of(const void *args)
{
	return ((const struct nvl_sock_opts *)args)->impl_name;
}

static int set_options(struct nvl_call *call, const void *args)
{
	nvl_call_overlay(call, &config_of(call)->opts[kind_of(args)]);
	config_of(call)->changed[kind_of(args)] = true;
	if (nvl_sock_check_available(kind_of(args), NULL))
		nvl_notice("sock_impl_set_options: impl_name '%s' is not available, so this has no effect",
			   nvl_sock_kind_names[kind_of(args)]);
	return 0;
}

static int get_options(struct nvl_call *call, const void *args)
{
	struct json_object *result = nvl_call_result(call, json_object_new_object());

	nvl_params_encode(result, nvl_sock_params, &config_of(call)->opts[kind_of(args)]);
	json_object_object_del(result, "impl_name");
	return 0;
}

static int set_default(struct nvl_call *call, const void *args)
{
	int rc = nvl_sock_check_available(kind_of(args), call->err);

	if (!rc)
		config_of(call)->default_kind = kind_of(args);
	return rc;
}

static int get_default(struct nvl_call *call, NVL_UNUSED const void *args)
{
	nvl_put_text(nvl_call_result(call, json_object_new_object()), "impl_name",
		     nvl_sock_kind_names[config_of(call)->default_kind]);
	return 0;
}

#define KIND_ARGS NVL_ARGS(struct nvl_sock_opts, NVL_SOCK_KIND_PARAM)

const struct nvl_method nvl_sock_methods[] = {
	{ "sock_impl_set_options", NULL, "Set a socket implementation's options", NVL_AT_STARTUP,
	  nvl_sock_params, sizeof(struct nvl_sock_opts), .run = set_options },
	{ "sock_impl_get_options", NULL, "Show a socket implementation's options",
	  NVL_ANY_TIME | NVL_READ_ONLY, KIND_ARGS, .run = get_options },
	{ "sock_set_default_impl", NULL, "Choose the socket implementation", NVL_AT_STARTUP, KIND_ARGS,
	  .saved_in = "sock", .run = set_default },
	{ "sock_get_default_impl", NULL, "Show the socket implementation", NVL_ANY_TIME | NVL_READ_ONLY,
	  .run = get_default },
	NVL_METHODS_END,
};
