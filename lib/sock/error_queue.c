/* Reads the kernel's reports of sends with MSG_ZEROCOPY, which arrive on the socket's error queue. */
#include "sock/group.h"

#include <linux/errqueue.h>

static bool read_report(int fd, struct sock_extended_err *report)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(*report) + sizeof(struct sockaddr_in6))];
	} control;
	struct msghdr message = { .msg_control = &control, .msg_controllen = sizeof(control) };

	if (recvmsg(fd, &message, MSG_ERRQUEUE) < 0 || !CMSG_FIRSTHDR(&message))
		return false;
	memcpy(report, CMSG_DATA(&control.header), sizeof(*report));
	return true;
}

/* One report covers a range of sends, and the ranges may come in any order. */
void nvl_zerocopy_read_error_queue(struct nvl_flight *flight)
{
	for (struct sock_extended_err report; flight && flight->count && read_report(flight->fd, &report);) {
		if (report.ee_origin != SO_EE_ORIGIN_ZEROCOPY)
			continue;
		nvl_list_for_each(send, &flight->sends, struct nvl_held_send, link)
			if (nvl_zerocopy_in_range(send->number, report.ee_info, report.ee_data))
				nvl_zerocopy_note_report(send, report.ee_code & SO_EE_CODE_ZEROCOPY_COPIED);
	}
}

NVL_COLD void nvl_zerocopy_drop_old_reports(struct nvl_sock *sock)
{
	for (struct sock_extended_err report; sock->zerocopy.has_old_sends && read_report(sock->fd, &report);)
		continue;
}
