#include "kernel.h"

#include "pdu/digest.h"
#include "random.h"
#include "trace.h"

#include <linux/errqueue.h>
#include <stdlib.h>

struct pinned_send {
	struct nvl_list link;
	uint64_t end;	     /* in the stream */
	uint64_t not_before; /* when its report may come; SIM_NEVER while that is missing */
	uint32_t number, digest;
	size_t count;
	struct iovec parts[];
};

#define LATE_MAX (50 * MSEC)

static bool reports_go_missing;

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
	if (reports_go_missing && sim_one_in(20)) {
		send->not_before = SIM_NEVER;
		sim_note(SIM_ZEROCOPY_REPORT_MISSING, wire->serial, send->number);
	} else if (sim_one_in(4)) {
		send->not_before = sim_now + sim_skewed(LATE_MAX);
		sim_note(SIM_ZEROCOPY_REPORT_LATE, wire->serial, send->number);
	}
	nvl_list_append(&wire->pinned, &send->link);
	sim_note(SIM_ZEROCOPY_SEND, wire->serial, send->number);
}

void sim_lose_reports(bool loses)
{
	reports_go_missing = loses;
}

static bool is_finished(const struct sim_wire *wire, const struct pinned_send *send)
{
	bool is_due = send->not_before == SIM_NEVER ? !reports_go_missing : sim_now >= send->not_before;

	return is_due && (send->end <= wire->to_host.arrived || wire->hung_up || wire->target_closed);
}

bool sim_has_report(const struct sim_wire *wire)
{
	nvl_list_for_each(send, &wire->pinned, struct pinned_send, link)
		if (is_finished(wire, send))
			return true;
	return false;
}

/* A report covers sends with consecutive numbers. */
bool sim_read_report(struct sim_wire *wire, struct msghdr *message)
{
	struct sock_extended_err report = { .ee_origin = SO_EE_ORIGIN_ZEROCOPY,
					    .ee_code = sim_one_in(30) ? SO_EE_CODE_ZEROCOPY_COPIED : 0 };
	struct cmsghdr *header = message->msg_control;
	bool any = false;

	nvl_list_for_each(send, &wire->pinned, struct pinned_send, link) {
		if (any && (!is_finished(wire, send) || send->number != report.ee_data + 1 || sim_one_in(2)))
			break;
		if (!is_finished(wire, send))
			continue;
		sim_require(digest_of(send) == send->digest,
			    "connection %u: memory changed while the kernel was sending it", wire->serial);
		if (&send->link != wire->pinned.next)
			sim_note(SIM_ZEROCOPY_REPORT_OVERTAKES, wire->serial, send->number);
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
