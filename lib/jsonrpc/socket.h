/* A listening Unix socket that only its owner can use, and that only one process can have. */
#pragma once

#include "handover/record.h"

#include <sys/un.h>

struct nvl_rpc_socket {
	int fd, lock_fd;
	struct sockaddr_un address;
	char lock_path[sizeof(struct sockaddr_un) + 8];
};

int nvl_rpc_socket_open(struct nvl_rpc_socket *sock, const char *path, struct nvl_error *err);
void nvl_rpc_socket_close(struct nvl_rpc_socket *sock);

void nvl_rpc_socket_save(const struct nvl_rpc_socket *sock, struct nvl_writer *writer);
int nvl_rpc_socket_inherit(struct nvl_rpc_socket *sock, struct nvl_reader saved, struct nvl_error *err);
