#include "nvme/warnings.h"

#include "util/log.h"

const char *const nvl_warning_names[NVL_WARNING_BITS] = {
	"spare",	   "temperature",   "reliability", "read_only",
	"volatile_backup", "pmr_read_only", "bit_6",	   "bit_7",
};

static const char *const meanings[NVL_WARNING_BITS] = {
	"its spare capacity is below the threshold",
	"its temperature is beyond a threshold",
	"its reliability is degraded",
	"its media have become read-only",
	"the backup of its volatile memory has failed",
	"its persistent memory region has become read-only",
	"bit 6 is set",
	"bit 7 is set",
};

/* These lines have no rate limit, since a failed fan makes all drives warn at once, and each must be named.
 */
void nvl_log_warnings(const char *kind, const char *name, uint8_t before, uint8_t now)
{
	for (unsigned bit = 0; bit < NVL_WARNING_BITS; bit++) {
		if (now & ~before & 1U << bit)
			nvl_log(NVL_LOG_ERROR, "%s %s has a critical warning: %s", kind, name, meanings[bit]);
		else if (before & ~now & 1U << bit)
			nvl_notice("%s %s no longer warns that %s", kind, name, meanings[bit]);
	}
}
