/* The daemon's command line. */
#pragma once

#include <nvlane/log.h>
#include <nvlane/target.h>

#define ALLOWED_HOSTS_MAX 256
#define LIST_TEXT_SIZE 4096

struct options {
	struct nvl_target_opts target;
	struct nvl_export_opts export;
	const char *config, *state_file, *check_config;
	bool ignore_config_errors, wait_for_rpc, no_rpc_server, check_upgrade;

	const char *allowed_hosts[ALLOWED_HOSTS_MAX + 1];
	char pci_allowed[LIST_TEXT_SIZE], pci_blocked[LIST_TEXT_SIZE];
};

/* Exits after --help, --version or a mistake. */
void parse_options(int argc, char **argv, struct options *options);
