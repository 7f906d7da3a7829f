#include "handover/closed.h"

#include <stdio.h>

/* Like an exec, the list belongs to the whole process. Its pages take memory only once they are used. */
static struct nvl_closed_connection listed[NVL_CLOSED_LISTED];
static size_t count;

void nvl_handover_note_closed(const char *transport, const char *peer, const char *hostnqn,
			      const char *subnqn, const char *reason)
{
	size_t index = nvl_atomic_add(count, 1) - 1;

	if (index >= NVL_CLOSED_LISTED)
		return;

	struct nvl_closed_connection *closed = &listed[index];

	snprintf(closed->transport, sizeof(closed->transport), "%s", transport);
	snprintf(closed->peer, sizeof(closed->peer), "%s", peer);
	snprintf(closed->hostnqn, sizeof(closed->hostnqn), "%s", hostnqn ?: "");
	snprintf(closed->subnqn, sizeof(closed->subnqn), "%s", subnqn ?: "");
	snprintf(closed->reason, sizeof(closed->reason), "%s", reason);
}

size_t nvl_closed_count(void)
{
	return nvl_load(count);
}

const struct nvl_closed_connection *nvl_closed_at(size_t index)
{
	return index < NVL_MIN(nvl_closed_count(), NVL_CLOSED_LISTED) ? &listed[index] : NULL;
}

void nvl_closed_forget(void)
{
	nvl_store(count, 0);
}

void nvl_closed_save(struct nvl_writer *writer)
{
	const struct nvl_closed_connection *closed;

	nvl_save_uint(writer, "closed_count", nvl_closed_count());
	nvl_save_list(writer, "closed");
	for (size_t i = 0; (closed = nvl_closed_at(i)); i++) {
		nvl_save_object(writer, NULL);
		nvl_save_text(writer, "transport", closed->transport);
		nvl_save_text(writer, "peer", closed->peer);
		nvl_save_text(writer, "hostnqn", closed->hostnqn);
		nvl_save_text(writer, "subnqn", closed->subnqn);
		nvl_save_text(writer, "reason", closed->reason);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

void nvl_closed_restore(struct nvl_reader upgrade)
{
	nvl_for_each_saved(closed, upgrade, "closed")
		nvl_handover_note_closed(nvl_saved_text(closed, "transport", SIZE_MAX),
					 nvl_saved_text(closed, "peer", SIZE_MAX),
					 nvl_saved_text(closed, "hostnqn", SIZE_MAX),
					 nvl_saved_text(closed, "subnqn", SIZE_MAX),
					 nvl_saved_text(closed, "reason", SIZE_MAX));
	if (nvl_closed_count() >= NVL_CLOSED_LISTED)
		nvl_store(count,
			  NVL_MAX(nvl_saved_uint(upgrade, "closed_count", UINT32_MAX), NVL_CLOSED_LISTED));
}
