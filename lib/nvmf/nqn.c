#include "nvmf/nvmf.h"

#include "util/text.h"

#include <ctype.h>

#define UUID_FORM "nqn.2014-08.org.nvmexpress:uuid:"
#define DATE_PATTERN "nqn.####-##."
#define LABEL_MAX 63

static const char *domain_fault(const char *domain, const char *end)
{
	size_t label = 0;

	for (const char *at = domain; at <= end; at++) {
		if (at < end && *at != '.') {
			if (!isalnum((uint8_t)*at) && *at != '-')
				return "its domain may hold only letters, digits, '-' and '.'";
			label++;
			continue;
		}
		if (!label || label > LABEL_MAX)
			return "each part of its domain must have 1 to 63 characters";
		label = 0;
	}
	return NULL;
}

static const char *fault(const char *nqn)
{
	struct nvl_uuid uuid;

	if (strlen(nqn) > NVL_NQN_MAX)
		return "it is longer than 223 bytes";
	if (!nvl_text_is_printable(nqn))
		return "it holds a control character or is not UTF-8";
	if (!strcmp(nqn, NVL_DISCOVERY_NQN))
		return NULL;
	if (!strncmp(nqn, UUID_FORM, strlen(UUID_FORM)))
		return nvl_uuid_parse(nqn + strlen(UUID_FORM), &uuid) ? NULL : "it does not end in a UUID";
	for (const char *want = DATE_PATTERN; *want; want++, nqn++)
		if (*want == '#' ? !isdigit((uint8_t)*nqn) : *nqn != *want)
			return "it must start with nqn.YYYY-MM.";

	const char *colon = strchr(nqn, ':');

	return colon && colon[1] ? domain_fault(nqn, colon) : "it needs ':' and a name after its domain";
}

int nvl_nqn_check(const char *parameter, const char *nqn, struct nvl_error *err)
{
	const char *reason = fault(nqn);

	if (reason)
		return nvl_fail(err, EINVAL,
				"%s '%s' is not an NQN such as nqn.2026-01.com.example:disk1: %s", parameter,
				nqn, reason);
	return 0;
}
