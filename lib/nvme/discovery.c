#include "nvme/remote.h"

#include "nvme/transport.h"
#include "util/text.h"

#include <stdlib.h>

#define ENTRIES_PER_READ (NVL_IDENTIFY_SIZE / sizeof(struct nvl_discovery_entry))
#define ATTEMPTS 10

static void tidy(char *field, size_t width)
{
	char text[sizeof(((struct nvl_discovery_entry *)0)->subnqn)];

	nvl_text_unpad(text, field, strnlen(field, width - 1));
	nvl_text_copy(field, width, text);
}

static int read_header(struct nvl_nvme_ctrlr *ctrlr, struct nvl_discovery_header *header,
		       struct nvl_error *err)
{
	int rc = nvl_nvme_read_log(ctrlr, NVL_PAGE_DISCOVERY, 0, sizeof(*header), err);

	memcpy(header, ctrlr->admin_data, sizeof(*header));
	if (!rc && (header->recfmt || header->numrec > NVL_DISCOVERY_ENTRIES_MAX))
		return nvl_fail(err, EPROTO,
				"the discovery log of %s has format %u and %" PRIu64
				" entries; format 0 and %u can be read",
				ctrlr->address, header->recfmt, header->numrec, NVL_DISCOVERY_ENTRIES_MAX);
	return rc;
}

static int read_entries(struct nvl_nvme_ctrlr *ctrlr, struct nvl_discovery_entry *entries, size_t count,
			struct nvl_error *err)
{
	for (size_t at = 0; at < count; at += ENTRIES_PER_READ) {
		uint32_t len = (uint32_t)(NVL_MIN(count - at, ENTRIES_PER_READ) * sizeof(*entries));
		int rc = nvl_nvme_read_log(ctrlr, NVL_PAGE_DISCOVERY,
					   sizeof(struct nvl_discovery_header) + at * sizeof(*entries), len,
					   err);

		if (rc)
			return rc;
		memcpy(entries + at, ctrlr->admin_data, len);
	}
	for (struct nvl_discovery_entry *entry = entries; entry < entries + count; entry++) {
		tidy(entry->trsvcid, sizeof(entry->trsvcid));
		tidy(entry->subnqn, sizeof(entry->subnqn));
		tidy(entry->traddr, sizeof(entry->traddr));
	}
	return 0;
}

/* Returns -EAGAIN if the log changed while it was being read. */
static int read_once(struct nvl_nvme_ctrlr *ctrlr, struct nvl_discovery_entry **entries, size_t *count,
		     struct nvl_error *err)
{
	struct nvl_discovery_header before, after;
	int rc = read_header(ctrlr, &before, err);

	if (rc)
		return rc;
	*count = before.numrec;
	*entries = calloc(*count + 1, sizeof(**entries));
	rc = *entries ? read_entries(ctrlr, *entries, *count, err) : nvl_fail_no_memory(err);
	if (!rc || rc == -EIO) {
		int failed = read_header(ctrlr, &after, NULL);

		if (!failed && after.genctr != before.genctr)
			rc = nvl_fail(err, EAGAIN, "the discovery log of %s keeps changing; try again",
				      ctrlr->address);
	}
	if (rc)
		free(*entries);
	return rc;
}

int nvl_nvme_discover(const struct nvl_nvme_remote *remote, const struct nvl_nvme_opts *opts,
		      struct nvl_sock_layer *sockets, struct nvl_discovery_entry **entries, size_t *count,
		      struct nvl_error *err)
{
	struct nvl_nvme_remote service = *remote;
	struct nvl_nvme_opts brief = *opts;
	struct nvl_nvme_ctrlr *ctrlr;
	unsigned attempts = 0;

	NVL_TEXT_COPY(service.subnqn, NVL_DISCOVERY_NQN);
	brief.keep_alive_timeout_ms = 0;

	int rc = nvl_nvme_attach_remote(&service, &brief, sockets, 0, NULL, &ctrlr, err);

	if (rc)
		return rc;
	do
		rc = read_once(ctrlr, entries, count, err);
	while (rc == -EAGAIN && ++attempts < ATTEMPTS);
	nvl_nvme_detach(ctrlr);
	return rc;
}
