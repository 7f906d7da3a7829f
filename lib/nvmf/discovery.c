/* The discovery log: what one host may use, at addresses that it can reach. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"
#include "util/text.h"

#include <stdlib.h>

/* What every subsystem must offer. */
#define REFERRED_ADMIN_QUEUE 32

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

static void append_entry(struct nvl_discovery_entry *entry, const char *subnqn, const char *traddr,
			 const char *trsvcid, struct nvl_log_window *window)
{
	char without_zone[sizeof(((struct nvl_address *)0)->traddr)];

	/* An IPv6 zone names one of our interfaces, and means nothing to the host. */
	nvl_text_copy(without_zone, strcspn(traddr, "%") + 1, traddr);
	nvl_text_pad(entry->trsvcid, sizeof(entry->trsvcid), trsvcid);
	nvl_text_pad(entry->traddr, sizeof(entry->traddr), without_zone);
	NVL_TEXT_COPY(entry->subnqn, subnqn);
	nvl_log_append(window, entry, sizeof(*entry));
}

static void add_referral(const struct nvl_referral *referral, uint16_t port_id, struct nvl_log_window *window)
{
	struct nvl_discovery_entry entry = {
		.trtype = referral->wire_type,
		.adrfam = referral->address.adrfam,
		.subtype =
			strcmp(referral->subnqn, NVL_DISCOVERY_NQN) ? NVL_SUBTYPE_NVM : NVL_SUBTYPE_REFERRAL,
		.treq = referral->secure_channel ? NVL_TREQ_SECURE_CHANNEL : 0,
		.portid = port_id,
		.cntlid = NVL_CNTLID_ANY,
		.asqsz = REFERRED_ADMIN_QUEUE,
	};

	memcpy(entry.tsas, referral->address_subtype, sizeof(referral->address_subtype));
	append_entry(&entry, referral->subnqn, referral->address.traddr, referral->address.trsvcid, window);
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
		/* A plain port is silent: libnvme 1.3 takes "not required" as a reason to use TLS. */
		.treq = NVL_TREQ_FLOW_CONTROL_OPTIONAL | (port->is_secure ? NVL_TREQ_SECURE_CHANNEL : 0),
		.portid = nvl_portid(subsystem->nvmf, port),
		.cntlid = NVL_CNTLID_ANY,
		.asqsz = (uint16_t)port->transport->opts.max_aq_depth,
		.eflags = subsystem->is_discovery ? NVL_EFLAGS_SAME_RECORDS | NVL_EFLAGS_PERSISTENT : 0,
	};

	memcpy(entry.tsas, port->transport->ops->address_subtype,
	       sizeof(port->transport->ops->address_subtype));
	if (port->is_secure)
		entry.tsas[0] = NVL_TSAS_TLS_1_3;
	append_entry(&entry, subsystem->opts.nqn, traddr, port->address.trsvcid, window);
}

void nvl_build_discovery_log(const struct nvl_qpair *qp, struct nvl_log_window *window)
{
	struct nvl_nvmf *nvmf = qp->transport->nvmf;
	struct nvl_discovery_header header = { .genctr = nvmf->generation };
	struct nvl_log_window for_header = *window;
	bool lists_itself = false;

	nvl_log_append(window, NULL, sizeof(header));
	nvl_list_for_each(subsystem, &nvmf->subsystems, struct nvl_subsystem, link) {
		if (!nvl_subsystem_allows(subsystem, qp->ctrlr->hostnqn))
			continue;
		nvl_list_for_each(listener, &subsystem->listeners, struct nvl_listener, link) {
			const char *traddr = address_for(&listener->port, qp);

			if (traddr && passes_filter(&listener->port, traddr, qp)) {
				add_entry(subsystem, &listener->port, traddr, window);
				header.numrec++;
				lists_itself |= subsystem->is_discovery && listener->port.id == qp->port.id;
			}
		}
	}
	/* The log is never empty. libnvme 1.3 reads the header with Retain Asynchronous Event, and stops
	 * there if it counts no entry, so that it would get no further notice. */
	if (!lists_itself) {
		add_entry(nvmf->discovery, &qp->port,
			  qp->port.wildcard ? qp->local.traddr : qp->port.address.traddr, window);
		header.numrec++;
	}

	uint16_t port_id = UINT16_MAX;

	nvl_list_for_each(referral, &nvmf->referrals, struct nvl_referral, link) {
		add_referral(referral, --port_id, window);
		header.numrec++;
	}
	nvl_log_append(&for_header, &header, sizeof(header));
}

void nvl_discovery_changed(struct nvl_nvmf *nvmf, const char *hostnqn)
{
	nvmf->generation++;
	if (nvmf->discovery_is_told)
		return;
	nvmf->discovery_is_told = !hostnqn;
	nvl_list_for_each(ctrlr, &nvmf->discovery->ctrlrs, struct nvl_ctrlr, link)
		if (!hostnqn || !strcmp(ctrlr->hostnqn, hostnqn))
			nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_DISCOVERY);
}

static struct nvl_referral *find_referral(struct nvl_nvmf *nvmf, const struct nvl_referral *wanted)
{
	nvl_list_for_each(referral, &nvmf->referrals, struct nvl_referral, link)
		if (referral->wire_type == wanted->wire_type && !strcmp(referral->subnqn, wanted->subnqn) &&
		    !strcmp(referral->address.traddr, wanted->address.traddr) &&
		    !strcmp(referral->address.trsvcid, wanted->address.trsvcid))
			return referral;
	return NULL;
}

int nvl_referral_add(struct nvl_nvmf *nvmf, const struct nvl_referral *wanted, struct nvl_error *err)
{
	struct nvl_referral *referral = malloc(sizeof(*referral));

	if (!referral)
		return nvl_fail_no_memory(err);
	*referral = *wanted;
	pthread_mutex_lock(&nvmf->lock);
	nvl_list_append(&nvmf->referrals, &referral->link);
	nvl_discovery_changed(nvmf, NULL);
	pthread_mutex_unlock(&nvmf->lock);
	return 0;
}

int nvl_referral_remove(struct nvl_nvmf *nvmf, const struct nvl_referral *wanted, struct nvl_error *err)
{
	struct nvl_referral *referral = find_referral(nvmf, wanted);

	if (!referral)
		return nvl_fail(err, ENOENT, "there is no referral to %s on traddr %s, trsvcid %s",
				wanted->subnqn, wanted->address.traddr, wanted->address.trsvcid);
	pthread_mutex_lock(&nvmf->lock);
	nvl_list_remove(&referral->link);
	nvl_discovery_changed(nvmf, NULL);
	pthread_mutex_unlock(&nvmf->lock);
	free(referral);
	return 0;
}
