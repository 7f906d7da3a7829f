#include "kernel.h"

#include "pdu/digest.h"
#include "random.h"
#include "trace.h"

#include <linux/errqueue.h>
#include <stdlib.h>

struct pinned_send {
	struct nvl_list link;
	uint64_t end; /* in the stream */
	uint32_t number, digest;
	size_t count;
	struct iovec parts[];
};

static uint32_t digest_of(const struct pinned_send *send)
{
	uint32_t sum = 0;

	for (size_t i = 0; i < send->count; i++)
		sum = 31 * sum + nvl_digest(send->parts[i].iov_base, send->parts[i].iov_len);
	return sum;
}

void sim_pin(struct sim_wire *wire, const struct msghdr *message, size_t len)
{
	struct pinned_send *send = malloc(sizeof(*send) + message->msg_iovlen * sizeof(struct iovec));

	sim_require(send, "the simulator is out of memory");
	*send = (struct pinned_send){ .end = wire->to_host.end, .number = wire->next_pinned_number++ };
	for (const struct iovec *part = message->msg_iov; len; part++) {
		send->parts[send->count] = (struct iovec){ part->iov_base, NVL_MIN(part->iov_len, len) };
		len -= send->parts[send->count++].iov_len;
	}
	send->digest = digest_of(send);
	nvl_list_append(&wire->pinned, &send->link);
	sim_note(SIM_ZEROCOPY_SEND, wire->serial, send->number);
}

static bool is_finished(const struct sim_wire *wire, const struct pinned_send *send)
{
	return send->end <= wire->to_host.arrived || wire->hung_up || wire->target_closed;
}

bool sim_has_report(const struct sim_wire *wire)
{
	const struct pinned_send *oldest = nvl_list_first(&wire->pinned, struct pinned_send, link);

	return oldest && is_finished(wire, oldest);
}

bool sim_read_report(struct sim_wire *wire, struct msghdr *message)
{
	struct sock_extended_err report = { .ee_origin = SO_EE_ORIGIN_ZEROCOPY };
	struct cmsghdr *header = message->msg_control;
	bool any = false;

	nvl_list_for_each(send, &wire->pinned, struct pinned_send, link) {
		if (!is_finished(wire, send) || (any && sim_one_in(2)))
			break;
		sim_require(digest_of(send) == send->digest,
			    "connection %u: memory changed while the kernel was sending it", wire->serial);
		report.ee_info = any ? report.ee_info : send->number;
		report.ee_data = send->number;
		any = true;
		nvl_list_remove(&send->link);
		free(send);
	}
	*header = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof(report)) };
	memcpy(CMSG_DATA(header), &report, sizeof(report));
	return any;
}

void sim_forget_pinned(struct sim_wire *wire)
{
	nvl_list_drain(send, &wire->pinned, struct pinned_send, link)
		free(send);
}
