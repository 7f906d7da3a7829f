/* The host's end of a connection. It checks every PDU that the target sends, without the help of lib/pdu. */
#pragma once

#include "wire.h"

#include "spec/auth.h"
#include "spec/fabrics.h"
#include "spec/tcp.h"

#define HOST_COMMANDS_MAX 256U

/* How far a connection is brought before the input takes over. */
enum host_role {
	ROLE_ADMIN,
	ROLE_IO_1,
	ROLE_IO_2,
	ROLE_NOT_CONNECTED,
	ROLE_NOT_ENABLED,
	ROLE_DISCOVERY,
	ROLE_NO_HANDSHAKE,
};

/* One byte of input. Its two low bits are the digests. */
enum host_style { STYLE_NO_FLOW_CONTROL = 1 << 2, STYLE_TRANSIENT = 1 << 3, STYLE_ALIGNMENT_SHIFT = 4 };

struct host_command {
	struct nvl_sqe sqe;
	uint8_t *data; /* that an R2T may ask for */
	uint32_t data_len;
	uint16_t status;
	bool outstanding, has_moved_data;
};

struct host {
	struct wire *wire;
	uint8_t style;
	struct nvl_pdu_handshake request; /* the first bytes that it sent */
	size_t bytes_sent;
	bool greeted, terminated;
	bool knows_commands; /* every capsule went through host_submit */
	uint16_t cntlid;
	uint8_t last_data[sizeof(struct nvl_auth_message)]; /* the start of its last C2HData */
	unsigned command_count;
	struct host_command commands[HOST_COMMANDS_MAX]; /* by command ID */
};

/* An I/O queue joins the controller `cntlid`. Without a `wire` afterwards, it had no way to connect. */
void host_open(struct host *host, enum host_role role, uint8_t style, uint16_t cntlid);
void host_free(struct host *host);

static inline bool host_is_open(const struct host *host)
{
	return host->wire && !host->wire->closed && !host->wire->hung_up && !host->terminated;
}

void host_send(struct host *host, const void *data, size_t len);

/* Gives the command its ID. `data` goes in the capsule, or else when it is asked for. */
void host_submit(struct host *host, const struct nvl_sqe *sqe, const void *data, uint32_t len,
		 bool in_capsule);

/* Checks what has arrived, and answers R2Ts. Returns whether there was anything. */
bool host_receive(struct host *host);

uint32_t host_crc32c(const void *data, size_t len);
