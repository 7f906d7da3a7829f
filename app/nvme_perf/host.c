#include "host.h"

#include <stdio.h>
#include <sys/resource.h>

static int choose_cores(const struct options *options, struct nvl_cores *cores, struct nvl_error *err)
{
	char first[16];

	snprintf(first, sizeof(first), "[%u]", nvl_env_first_cpu());

	int rc = options->core_map
			 ? nvl_cores_from_map(options->core_map, cores, err)
			 : nvl_cores_from_mask(options->core_mask ? options->core_mask : first, cores, err);

	if (!rc)
		rc = nvl_env_check_cores(cores, err);
	if (rc)
		nvl_error_prefix(err, options->core_map ? "--lcores: " : "-c (--core-mask): ");
	return rc;
}

static void allow_many_connections(void)
{
	struct rlimit files;

	if (getrlimit(RLIMIT_NOFILE, &files))
		return;
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
}

static void start_sockets(struct host *host)
{
	const struct options *options = host->options;
	struct nvl_sock_config config = { 0 };
	cpu_set_t every_core;
	bool uses_tcp = false;

	nvl_sock_config_init(&config);
	if (options->sock_kind != NOT_GIVEN && options->sock_kind != NVL_SOCK_SSL)
		config.default_kind = (enum nvl_sock_kind)options->sock_kind;
	for (unsigned kind = 0; kind < NVL_SOCK_KINDS; kind++) {
		config.opts[kind].enable_placement_id = (uint32_t)options->placement;
		config.opts[kind].enable_zerocopy_send_client = !options->always_copies;
		config.opts[kind].zerocopy_threshold = (uint32_t)options->zerocopy_threshold;
		if (options->busy_poll_usecs != NOT_GIVEN)
			config.opts[kind].busy_poll_usecs = (uint32_t)options->busy_poll_usecs;
	}
	config.opts[NVL_SOCK_SSL].enable_ktls = options->enable_ktls && !options->disable_ktls;
	memset(&every_core, 0xff, sizeof(every_core));
	nvl_sock_layer_init(&host->sockets, &host->reactors, &config, &every_core);
	for (unsigned i = 0; i < options->id_count; i++)
		uses_tcp |= is_tcp(&options->ids[i]);
	if (uses_tcp && !options->discover && !options->identify)
		nvl_sock_layer_start(&host->sockets);
}

int host_start(struct host *host, const struct options *options, struct nvl_error *err)
{
	struct nvl_env_opts env = { .no_huge = options->no_huge,
				    .mem_size_mib = (unsigned)options->memory_mib,
				    .iova_mode = options->iova_mode,
				    .vfio_vf_token = options->vfio_vf_token,
				    .pci_allowed = options->allowed_drives };
	struct nvl_cores cores;

	host->options = options;
	nvl_params_set_defaults(nvl_nvme_params, &host->nvme_opts);
	host->nvme_opts.serves_no_hosts = true;
	if (options->keep_alive_ms != NOT_GIVEN)
		host->nvme_opts.keep_alive_timeout_ms = (uint32_t)options->keep_alive_ms;
	allow_many_connections();

	int rc = choose_cores(options, &cores, err);

	if (!rc)
		rc = nvl_env_init(&env, err);
	if (rc)
		return rc;
	nvl_env_reserve_cores(&cores);
	rc = nvl_reactors_create(&host->reactors, &cores, err);
	if (!rc)
		rc = nvl_reactors_start(&host->reactors, err);
	if (rc)
		nvl_reactors_destroy(&host->reactors);
	else
		start_sockets(host);
	return rc;
}

void host_stop(struct host *host)
{
	nvl_sock_layer_destroy(&host->sockets);
	nvl_reactors_stop(&host->reactors);
	nvl_reactors_destroy(&host->reactors);
}

int host_open_admin(struct host *host, const struct transport_id *id, struct nvl_nvme_ctrlr **ctrlr,
		    struct nvl_error *err)
{
	return id->is_remote ? nvl_nvme_attach_remote(&id->at, &host->nvme_opts, &host->sockets, 0, NULL,
						      ctrlr, err)
			     : nvl_nvme_attach_pcie(id->at.traddr, &host->nvme_opts, 0, NULL, ctrlr, err);
}
