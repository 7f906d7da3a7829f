/* Serving one disk with no configuration. */
#include "api/api.h"

#include "util/text.h"

#include <stdio.h>

#define DEFAULT_LISTEN "127.0.0.1:4420"
#define DEFAULT_NQN "nqn.2016-06.io.spdk:cnode1"

static int parse_listen(const struct nvl_export_opts *opts, struct nvl_listen_address *address,
			struct nvl_error *err)
{
	const char *text = opts->listen, *colon = strrchr(text, ':');
	bool bare_ipv6 = colon && text[0] != '[' && strchr(text, ':') != colon;
	union nvl_endpoint at;

	if (!colon || colon == text || bare_ipv6 || colon - text >= (long)sizeof(address->traddr) ||
	    !NVL_TEXT_COPY(address->trsvcid, colon + 1))
		return nvl_fail(err, EINVAL,
				"--listen '%s' is not ADDR:PORT, such as 192.0.2.1:4420 or [::1]:4420", text);
	nvl_text_copy(address->traddr, (size_t)(colon - text) + 1, text);
	NVL_TEXT_COPY(address->trtype, "tcp");
	if (nvl_endpoint_resolve(&at, text[0] == '[' ? AF_INET6 : AF_INET, address->traddr, address->trsvcid,
				 err)) {
		nvl_error_prefix(err, "--listen '%s': ", text);
		return -EINVAL;
	}
	nvl_endpoint_host(&at, address->traddr);
	if (!nvl_endpoint_is_loopback(&at) && !opts->allow_any_host && !opts->allowed_hosts)
		return nvl_fail(err, EINVAL,
				"--listen '%s' is open to other machines; say who may use the disk, with "
				"--allow-host NQN or --allow-any-host",
				text);
	return 0;
}

static int create_subsystem(struct nvl_target *target, const struct nvl_export_opts *opts,
			    struct nvl_error *err)
{
	struct nvl_subsystem_opts subsystem;

	nvl_params_set_defaults(nvl_subsystem_params, &subsystem);
	subsystem.allow_any_host = !opts->allowed_hosts;
	if (nvl_nqn_check("--nqn", opts->nqn, err))
		return -EINVAL;
	for (const char *const *host = opts->allowed_hosts; host && *host; host++)
		if (nvl_nqn_check("--allow-host", *host, err))
			return -EINVAL;
	NVL_TEXT_COPY(subsystem.nqn, opts->nqn);
	return nvl_target_create_subsystem(target, &subsystem, err);
}

static int create_disk(struct nvl_target *target, const char *path, struct nvl_bdev **bdev,
		       struct nvl_error *err)
{
	struct nvl_bdev_opts disk = { 0 };
	unsigned number = 0;

	if (!NVL_TEXT_COPY(disk.filename, path) || !nvl_text_is_printable(path))
		return nvl_fail(err, EINVAL,
				"--export '%s' is too long, holds a control character or is not UTF-8", path);
	do
		snprintf(disk.name, sizeof(disk.name), "Export%u", number++);
	while (nvl_target_find_bdev(target, disk.name, NULL));
	return nvl_target_create_bdev(target, &nvl_aio_driver, &disk, bdev, err);
}

static int serve(struct nvl_target *target, const struct nvl_export_opts *opts, const struct nvl_bdev *bdev,
		 const struct nvl_listen_address *address, struct nvl_error *err)
{
	struct nvl_subsystem *subsystem = nvl_subsystem_find(target->nvmf, opts->nqn);
	struct nvl_ns_opts ns = { 0 };
	struct nvl_transport_args tcp = { 0 };
	uint32_t nsid;

	NVL_TEXT_COPY(ns.bdev_name, bdev->opts.name);
	nvl_params_set_defaults(nvl_transport_params, &tcp);
	NVL_TEXT_COPY(tcp.trtype, "tcp");

	int rc = nvl_target_add_ns(target, subsystem, &ns, &nsid, err);

	for (const char *const *host = opts->allowed_hosts; !rc && host && *host; host++)
		if (!nvl_subsystem_find_host(subsystem, *host))
			rc = nvl_subsystem_add_host(subsystem, *host, err);
	if (!rc && !target->transports[NVL_TRTYPE_TCP].base)
		rc = nvl_target_create_transport(target, &tcp, err);
	return rc ? rc : nvl_target_add_listener(target, subsystem, address, NVL_SOCK_KINDS, err);
}

static int export(struct nvl_target *target, const struct nvl_export_opts *opts,
		  const struct nvl_listen_address *address, struct nvl_error *err)
{
	struct nvl_bdev *bdev = NULL;
	int rc = target->started ? create_subsystem(target, opts, err)
				 : nvl_fail(err, EPERM, "the target has not started");

	if (rc)
		return rc;
	rc = create_disk(target, opts->path, &bdev, err);

	bool has_disk = !rc;

	if (has_disk)
		rc = serve(target, opts, bdev, address, err);
	if (!rc) {
		nvl_notice("serving %s; on a host, run: nvme connect -t tcp -a %s -s %s -n %s", opts->path,
			   address->traddr, address->trsvcid, opts->nqn);
		return 0;
	}
	nvl_target_delete_subsystem(target, opts->nqn, NULL);
	if (has_disk)
		nvl_target_delete_bdev(target, bdev, NULL);
	return rc;
}

struct request {
	struct nvl_target *target;
	const struct nvl_export_opts *opts;
	struct nvl_error *err;
};

static int check_and_export(void *arg)
{
	const struct request *request = arg;
	struct nvl_target *target = request->target;
	struct nvl_error *err = request->err;
	struct nvl_listen_address address = { 0 };
	struct nvl_export_opts opts;
	int rc = nvl_api_copy_opts(&opts, sizeof(opts), request->opts, err);

	if (rc)
		return rc;
	opts.listen = opts.listen ? opts.listen : DEFAULT_LISTEN;
	opts.nqn = opts.nqn ? opts.nqn : DEFAULT_NQN;
	if (opts.allowed_hosts && !*opts.allowed_hosts)
		opts.allowed_hosts = NULL;
	if (!opts.path)
		return nvl_fail(err, EINVAL, "there is no path to export");
	if (opts.allowed_hosts && opts.allow_any_host)
		return nvl_fail(err, EINVAL, "--allow-host and --allow-any-host exclude each other");
	rc = parse_listen(&opts, &address, err);
	if (rc)
		return rc;
	nvl_target_begin(target);
	rc = target->rpc->state ? nvl_fail(err, EINVAL, "--export and --state-file exclude each other")
				: export(target, &opts, &address, err);
	nvl_target_end(target);
	return rc;
}

int nvl_target_export(struct nvl_target *target, const struct nvl_export_opts *opts, struct nvl_error *err)
{
	return nvl_api_blocking(target, check_and_export, &(struct request){ target, opts, err }, err);
}
