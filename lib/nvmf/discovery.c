/* The discovery log: what one host may use, at addresses that it can reach. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"
#include "util/text.h"

/* A wildcard is shown as the address that this host has reached us on. In the other family there is none. */
static const char *address_for(const struct nvl_port *port, const struct nvl_qpair *qp)
{
	if (!port->wildcard)
		return port->address.traddr;
	return port->address.adrfam == qp->local.adrfam ? qp->local.traddr : NULL;
}

static bool passes_filter(const struct nvl_port *port, const char *traddr, const struct nvl_qpair *qp)
{
	unsigned filter = qp->transport->nvmf->discovery_filter;

	return (!(filter & NVL_MATCH_TRANSPORT) || port->transport == qp->transport) &&
	       (!(filter & NVL_MATCH_ADDRESS) || !strcmp(traddr, qp->local.traddr)) &&
	       (!(filter & NVL_MATCH_SERVICE) || !strcmp(port->address.trsvcid, qp->local.trsvcid));
}

static void add_entry(const struct nvl_subsystem *subsystem, const struct nvl_port *port, const char *traddr,
		      struct nvl_log_window *window)
{
	if (window->size + sizeof(struct nvl_discovery_entry) <= window->offset ||
	    window->size >= window->offset + window->len) {
		nvl_log_append(window, NULL, sizeof(struct nvl_discovery_entry));
		return;
	}

	struct nvl_discovery_entry entry = {
		.trtype = port->transport->ops->wire_type,
		.adrfam = port->address.adrfam,
		.subtype = subsystem->is_discovery ? NVL_SUBTYPE_THIS_DISCOVERY : NVL_SUBTYPE_NVM,
		/* Silent on secure channels: libnvme 1.3 takes "not required" as a reason to use TLS. */
		.treq = NVL_TREQ_FLOW_CONTROL_OPTIONAL,
		.portid = (uint16_t)port->id,
		.cntlid = NVL_CNTLID_ANY,
		.asqsz = (uint16_t)port->transport->opts.max_aq_depth,
		.eflags = subsystem->is_discovery ? NVL_EFLAGS_SAME_RECORDS | NVL_EFLAGS_PERSISTENT : 0,
	};
	char without_zone[sizeof(port->address.traddr)];

	memcpy(entry.tsas, port->transport->ops->address_subtype,
	       sizeof(port->transport->ops->address_subtype));
	/* An IPv6 zone names one of our interfaces, and means nothing to the host. */
	nvl_text_copy(without_zone, strcspn(traddr, "%") + 1, traddr);
	nvl_text_pad(entry.trsvcid, sizeof(entry.trsvcid), port->address.trsvcid);
	nvl_text_pad(entry.traddr, sizeof(entry.traddr), without_zone);
	NVL_TEXT_COPY(entry.subnqn, subsystem->opts.nqn);
	nvl_log_append(window, &entry, sizeof(entry));
}

void nvl_build_discovery_log(const struct nvl_qpair *qp, struct nvl_log_window *window)
{
	struct nvl_nvmf *nvmf = qp->transport->nvmf;
	struct nvl_discovery_header header = { .generation = nvmf->generation };
	struct nvl_log_window for_header = *window;

	nvl_log_append(window, NULL, sizeof(header));
	nvl_list_for_each(subsystem, &nvmf->subsystems, struct nvl_subsystem, link) {
		if (!nvl_subsystem_allows(subsystem, qp->ctrlr->hostnqn))
			continue;
		nvl_list_for_each(listener, &subsystem->listeners, struct nvl_listener, link) {
			const char *traddr = address_for(&listener->port, qp);

			if (traddr && passes_filter(&listener->port, traddr, qp)) {
				add_entry(subsystem, &listener->port, traddr, window);
				header.records++;
			}
		}
	}
	nvl_log_append(&for_header, &header, sizeof(header));
}
