#include "values.h"

#include "env/pci.h"
#include "util/log.h"
#include "util/text.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define BLANKS " \t\n"
#define TRANSPORT_ID_MAX 2047

int parse_count(const char *text, uint64_t min, uint64_t max, uint64_t *count, struct nvl_error *err)
{
	static const char prefixes[] = "kmgt";
	char *end;

	errno = 0;

	uint64_t number = strtoull(text, &end, 10);
	const char *prefix = *end ? strchr(prefixes, tolower((uint8_t)*end)) : NULL;
	unsigned shift = prefix ? 10 * (unsigned)(prefix - prefixes + 1) : 0;
	bool ends_well =
		!*end || (prefix && (!end[1] || !strcasecmp(end + 1, "b") || !strcasecmp(end + 1, "ib")));

	if (!isdigit((uint8_t)*text) || errno || !ends_well || number > max >> shift || number << shift < min)
		return nvl_fail(err, EINVAL, "'%s' is not a whole number from %" PRIu64 " to %" PRIu64, text,
				min, max);
	*count = number << shift;
	return 0;
}

int parse_real(const char *text, double min, double max, double *real, struct nvl_error *err)
{
	char *end;
	double number = strtod(text, &end);

	if (end == text || *end || !(number >= min && number <= max))
		return nvl_fail(err, EINVAL, "'%s' is not a number from %.10g to %.10g", text, min, max);
	*real = number;
	return 0;
}

static int take_transport_type(const char *value, struct transport_id *id, struct nvl_error *err)
{
	id->at.is_rdma = !strcasecmp(value, "rdma");
	id->is_remote = id->at.is_rdma || !strcasecmp(value, "tcp");
	if (!id->is_remote && strcasecmp(value, "pcie") != 0)
		return nvl_fail(err, EINVAL, "trtype '%s' is not available; use TCP, RDMA or PCIe", value);
	return 0;
}

static int take_nsid(const char *value, struct transport_id *id, struct nvl_error *err)
{
	uint64_t nsid = 0;
	int rc = parse_count(value, 1, NVL_NSID_ALL - 1, &nsid, err);

	if (rc)
		nvl_error_prefix(err, "ns ");
	id->nsid = (uint32_t)nsid;
	return rc;
}

static int take_pair(const char *key, const char *value, struct transport_id *id, struct nvl_error *err)
{
	struct nvl_nvme_remote *at = &id->at;
	const struct {
		const char *key;
		char *to;
		size_t size;
	} texts[] = {
		{ "adrfam", at->adrfam, sizeof(at->adrfam) },
		{ "traddr", at->traddr, sizeof(at->traddr) },
		{ "trsvcid", at->trsvcid, sizeof(at->trsvcid) },
		{ "subnqn", at->subnqn, sizeof(at->subnqn) },
		{ "hostnqn", at->hostnqn, sizeof(at->hostnqn) },
		{ "hostaddr", at->hostaddr, sizeof(at->hostaddr) },
		{ "priority", at->priority, sizeof(at->priority) },
	};

	if (!nvl_text_is_printable(value))
		return nvl_fail(err, EINVAL, "%s '%s' is not printable UTF-8", key, value);
	if (!strcasecmp(key, "trtype"))
		return take_transport_type(value, id, err);
	if (!strcasecmp(key, "ns"))
		return take_nsid(value, id, err);
	if (!strcasecmp(key, "hostsvcid") || !strcasecmp(key, "alt_traddr")) {
		nvl_notice("%s has no effect: the system chooses local ports, and a controller has one path",
			   key);
		return 0;
	}
	for (size_t i = 0; i < NVL_COUNT(texts); i++)
		if (!strcasecmp(key, texts[i].key))
			return nvl_text_copy(texts[i].to, texts[i].size, value)
				       ? 0
				       : nvl_fail(err, EINVAL, "%s is longer than %zu bytes", key,
						  texts[i].size - 1);
	return nvl_fail(err, EINVAL,
			"the key '%s' is unknown; use trtype, adrfam, traddr, trsvcid, subnqn, ns, hostnqn, "
			"hostaddr or priority",
			key);
}

static int settle(struct transport_id *id, struct nvl_error *err)
{
	char address[NVL_PCI_ADDRESS_SIZE];

	if (id->is_remote) {
		if (!strcmp(id->at.subnqn, NVL_DISCOVERY_NQN))
			id->at.subnqn[0] = '\0';
		if (!id->at.trsvcid[0])
			NVL_TEXT_COPY(id->at.trsvcid, NVL_DEFAULT_PORT);
		return id->at.traddr[0] ? 0
					: nvl_fail(err, EINVAL, "trtype:%s needs a traddr", trtype_of(id));
	}
	/* Or a forgotten trtype would send the workload to every local drive. */
	if (id->at.trsvcid[0] || id->at.subnqn[0] || id->at.adrfam[0] || id->at.hostaddr[0])
		return nvl_fail(err, EINVAL, "adrfam, trsvcid, subnqn and hostaddr need trtype:TCP or RDMA");
	if (!id->at.traddr[0])
		return 0;
	if (nvl_pci_parse_address(id->at.traddr, address, err)) {
		nvl_error_prefix(err, "without trtype:TCP or RDMA, traddr ");
		return -EINVAL;
	}
	NVL_TEXT_COPY(id->at.traddr, address);
	return 0;
}

int parse_transport_id(const char *text, struct transport_id *id, struct nvl_error *err)
{
	char copy[TRANSPORT_ID_MAX + 1], *rest = NULL;

	*id = (struct transport_id){ 0 };
	if (!NVL_TEXT_COPY(copy, text))
		return nvl_fail(err, EINVAL, "it is longer than %d bytes", TRANSPORT_ID_MAX);
	if (!text[strspn(text, BLANKS)])
		return nvl_fail(err, EINVAL, "it is empty; 'trtype:PCIe' stands for all local drives");
	for (char *key = strtok_r(copy, BLANKS, &rest); key; key = strtok_r(NULL, BLANKS, &rest)) {
		char *separator = strpbrk(key, ":=");

		if (!separator || !separator[1])
			return nvl_fail(err, EINVAL, "'%s' is not of the form key:value", key);
		*separator = '\0';
		if (take_pair(key, separator + 1, id, err))
			return -EINVAL;
	}
	return settle(id, err);
}
