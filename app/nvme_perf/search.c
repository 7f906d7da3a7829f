#include "search.h"

#include "spec/rdma.h"
#include "util/log.h"
#include "util/text.h"

#include <glob.h>
#include <stdlib.h>

#define NVME_CLASS "0x010802"

static int add(struct id_list *list, const struct transport_id *id, struct nvl_error *err)
{
	if (list->count == CONTROLLERS_MAX)
		return nvl_fail(err, E2BIG, "there are more than %u controllers; choose some with subnqn",
				CONTROLLERS_MAX);
	if (!list->at)
		list->at = calloc(CONTROLLERS_MAX, sizeof(list->at[0]));
	if (!list->at)
		return nvl_fail_no_memory(err);
	list->at[list->count++] = *id;
	return 0;
}

int search_local_drives(const struct options *options, const struct transport_id *wanted,
			struct id_list *found, struct nvl_error *err)
{
	glob_t paths;
	int rc = 0;

	if (!nvl_pci_list_bound(&paths))
		return 0;
	for (size_t i = 0; !rc && i < paths.gl_pathc; i++) {
		const char *address = basename(paths.gl_pathv[i]);
		struct transport_id id = *wanted;
		char class[16];

		if (!nvl_text_read_file(class, sizeof(class), "%s/class", paths.gl_pathv[i]) ||
		    strcmp(class, NVME_CLASS) != 0 ||
		    (wanted->at.traddr[0] && strcmp(wanted->at.traddr, address) != 0) ||
		    (options->allowed_drives[0] && !strstr(options->allowed_drives, address)))
			continue;
		NVL_TEXT_COPY(id.at.traddr, address);
		rc = add(found, &id, err);
	}
	globfree(&paths);
	return rc;
}

/* Only by the transport that was named: a subsystem that listens on both would otherwise count twice. */
static bool can_reach(const struct nvl_discovery_entry *entry, const struct transport_id *service)
{
	return service->at.is_rdma ? entry->trtype == NVL_WIRE_TRTYPE_RDMA
				   : entry->trtype == NVL_WIRE_TRTYPE_TCP && !entry->tsas[0];
}

static int add_entry(const struct nvl_discovery_entry *entry, const struct transport_id *service,
		     struct id_list *found, struct nvl_error *err)
{
	struct transport_id id = *service;

	if (entry->subtype == NVL_SUBTYPE_THIS_DISCOVERY)
		return 0;
	if (entry->subtype != NVL_SUBTYPE_NVM || !can_reach(entry, service) ||
	    !NVL_TEXT_COPY(id.at.subnqn, entry->subnqn)) {
		nvl_notice("%s at %s is left out: it is no subsystem on %s", entry->subnqn, entry->traddr,
			   service->at.is_rdma ? "RDMA" : "plain TCP");
		return 0;
	}
	NVL_TEXT_COPY(id.at.trsvcid, entry->trsvcid);
	/* A wildcard listener is wherever its discovery service is. */
	if (strcmp(entry->traddr, "0.0.0.0") != 0 && strcmp(entry->traddr, "::") != 0) {
		NVL_TEXT_COPY(id.at.traddr, entry->traddr);
		id.at.adrfam[0] = '\0';
	}
	return add(found, &id, err);
}

static int search_subsystems(struct host *host, const struct transport_id *service, struct id_list *found,
			     struct nvl_error *err)
{
	struct nvl_discovery_entry *entries;
	unsigned before = found->count;
	size_t count;
	int rc = nvl_nvme_discover(&service->at, &host->nvme_opts, &host->sockets, &entries, &count, err);

	if (rc)
		return rc;
	for (size_t i = 0; !rc && i < count; i++)
		rc = add_entry(&entries[i], service, found, err);
	free(entries);
	if (!rc && found->count == before)
		return nvl_fail(err, ENODEV, "discovery at %s port %s lists no subsystem for this hostnqn",
				service->at.traddr, service->at.trsvcid);
	return rc;
}

static int search(struct host *host, const struct transport_id *id, struct id_list *found,
		  struct nvl_error *err)
{
	unsigned before = found->count;

	if (id->is_remote ? id->at.subnqn[0] : id->at.traddr[0])
		return add(found, id, err);
	if (id->is_remote)
		return search_subsystems(host, id, found, err);

	int rc = search_local_drives(host->options, id, found, err);

	if (!rc && found->count == before)
		return nvl_fail(err, ENODEV,
				"no NVMe drive%s is bound to vfio-pci; run nvlane-setup" NVL_SETUP_NOTE
				", or name a target with -r",
				host->options->allowed_drives[0] ? " that -b allows" : "");
	return rc;
}

int search_controllers(struct host *host, struct id_list *found, struct nvl_error *err)
{
	int rc = 0;

	for (unsigned i = 0; !rc && i < host->options->id_count; i++)
		rc = search(host, &host->options->ids[i], found, err);
	return rc;
}
