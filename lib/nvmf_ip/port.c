#include "nvmf_ip/port.h"

#include "handover/closed.h"
#include "nvmf/ctrlr.h"

#include <stdio.h>

void nvl_ip_describe(const union nvl_endpoint *at, struct nvl_address *address)
{
	address->adrfam = at->any.sa_family == AF_INET6 ? NVL_ADRFAM_IPV6 : NVL_ADRFAM_IPV4;
	nvl_endpoint_host(at, address->traddr);
	snprintf(address->trsvcid, sizeof(address->trsvcid), "%u", nvl_endpoint_port(at));
}

int nvl_ip_resolve(enum nvl_adrfam adrfam, const char *traddr, const char *trsvcid, struct nvl_ip_port *port,
		   struct nvl_error *err)
{
	bool ipv6 = adrfam == NVL_ADRFAM_IPV6, either = adrfam == NVL_ADRFAM_ANY && strchr(traddr, ':');

	*port = (struct nvl_ip_port){ 0 };

	int rc = nvl_endpoint_resolve(&port->at,
				      ipv6     ? AF_INET6
				      : either ? AF_UNSPEC
					       : AF_INET,
				      traddr, trsvcid, err);

	if (rc)
		return rc;
	port->port.wildcard = nvl_endpoint_is_wildcard(&port->at);
	nvl_ip_describe(&port->at, &port->port.address);
	return 0;
}

void nvl_ip_note_closed(const struct nvl_qpair *qp, const char *reason)
{
	nvl_handover_note_closed(qp->ops->name, qp->name, qp->ctrlr ? qp->ctrlr->hostnqn : NULL,
				 qp->ctrlr ? qp->subsystem->opts.nqn : NULL, reason);
}
