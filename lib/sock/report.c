/* Reports the sockets that each reactor has at the moment, for sock_get_placement. */
#include "sock/group.h"

struct report_call {
	struct nvl_sock_layer *layer;
	struct nvl_sock_report *reports;
};

static void count_socket(struct nvl_sock_report *report, const struct nvl_sock *sock)
{
	unsigned at = 0;

	report->connections++;
	report->busy_connections += sock->place.busy;
	if (!sock->napi_id)
		return;
	while (at < report->queue_count && report->queues[at].napi_id != sock->napi_id)
		at++;
	if (at == NVL_REPORT_QUEUES)
		return;
	report->queue_count += at == report->queue_count;
	report->queues[at].napi_id = sock->napi_id;
	report->queues[at].connections++;
	report->queues[at].is_polled |= sock->polling != NVL_QUEUE_UNPOLLED;
	report->queues[at].suspends |= nvl_busy_poll_suspends(sock);
}

static void report_reactor(struct nvl_reactor *reactor, void *arg)
{
	struct report_call *report_call = arg;
	struct nvl_placement *placement = &report_call->layer->placement;
	struct nvl_sock_report *report = &report_call->reports[reactor->index];

	memset(report, 0, sizeof(*report));
	for (unsigned kind = 0; kind < NVL_SOCK_KINDS; kind++) {
		struct nvl_sock_group *group = report_call->layer->group[reactor->index][kind];

		if (!group)
			continue;
		if (kind == report_call->layer->config.default_kind || !report->polling)
			report->polling = group->busy.mode;
		report->zerocopy_sends += group->zerocopy.sends;
		for (unsigned way = 0; way < NVL_SEND_WAYS; way++)
			report->sent_bytes[way] += group->zerocopy.bytes[way];
		nvl_list_for_each(sock, &group->sockets, struct nvl_sock, link)
			count_socket(report, sock);
	}
	pthread_mutex_lock(&placement->lock);
	report->usable = placement->reactor[reactor->index].usable;
	report->moves_in = placement->reactor[reactor->index].moves_in;
	report->moves_out = placement->reactor[reactor->index].moves_out;
	pthread_mutex_unlock(&placement->lock);
}

void nvl_sock_layer_report(struct nvl_sock_layer *layer, struct nvl_sock_report *reports)
{
	nvl_reactors_call(layer->reactors, report_reactor, &(struct report_call){ layer, reports });
}
