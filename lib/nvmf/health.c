/* What hosts learn of the health of the disks: the SMART / Health Information log and its events. A host sees
 * the worst of the namespaces that it can see. */
#include "nvmf/command.h"

#include "nvmf/ctrlr.h"

#define DATA_UNIT (UINT64_C(1000) * 512)
#define HOUR (3600 * SEC)

/* Adds the warning that follows from the host's own temperature thresholds. */
static uint8_t warnings_for(const struct nvl_ctrlr *ctrlr, const struct nvl_health *health)
{
	const uint16_t *thresholds = ctrlr->features.temperature;
	bool is_beyond = health->temperature >= thresholds[0] || health->temperature <= thresholds[1];

	return health->critical_warning | (health->temperature && is_beyond ? NVL_WARNING_TEMPERATURE : 0);
}

uint8_t nvl_ctrlr_warnings(const struct nvl_ctrlr *ctrlr)
{
	uint8_t warnings = 0;

	nvl_assert_locked(&ctrlr->subsystem->nvmf->lock);
	for (uint32_t nsid = 1; nsid <= ctrlr->subsystem->opts.max_namespaces; nsid++) {
		const struct nvl_ns *ns = nvl_ctrlr_find_ns(ctrlr, nsid);

		warnings |= ns ? warnings_for(ctrlr, &ns->health) : 0;
	}
	return warnings;
}

/* The bits of the event configuration are those of the Critical Warning field. */
void nvl_ctrlr_raise_warnings(struct nvl_ctrlr *ctrlr, uint8_t warnings)
{
	nvl_ctrlr_raise_event(ctrlr, warnings & ctrlr->events_enabled);
}

void nvl_ctrlr_show_health(struct nvl_ctrlr *ctrlr, const struct nvl_ns *ns)
{
	if (nvl_ctrlr_find_ns(ctrlr, ns->opts.nsid) == ns)
		nvl_ctrlr_raise_warnings(ctrlr, warnings_for(ctrlr, &ns->health));
}

void nvl_ns_set_health(struct nvl_ns *ns, const struct nvl_health *health)
{
	struct nvl_health old = ns->has_told_health ? ns->told_health : ns->health;

	nvl_assert_locked(&ns->subsystem->nvmf->lock);
	ns->has_told_health &= nvl_all_zero(health, sizeof(*health));
	ns->health = *health;
	if (health->critical_warning == old.critical_warning && health->temperature == old.temperature)
		return;
	nvl_list_for_each(ctrlr, &ns->subsystem->ctrlrs, struct nvl_ctrlr, link)
		if (nvl_ctrlr_find_ns(ctrlr, ns->opts.nsid) == ns)
			nvl_ctrlr_raise_warnings(ctrlr,
						 warnings_for(ctrlr, health) & ~warnings_for(ctrlr, &old));
}

uint16_t nvl_build_health_log(const struct nvl_req *req, struct nvl_log_window *window)
{
	const struct nvl_ctrlr *ctrlr = req->qp->ctrlr;
	const struct nvl_subsystem *subsystem = ctrlr->subsystem;
	bool all = !req->cmd.nsid || req->cmd.nsid == NVL_NSID_ALL;
	struct nvl_usage usage = all ? subsystem->past_usage : (struct nvl_usage){ 0 };
	struct nvl_health worst = { .power_on_hours =
					    (req->reactor->now - subsystem->nvmf->started_at) / HOUR };

	if (!all && !nvl_ctrlr_find_ns(ctrlr, req->cmd.nsid))
		return NVL_SC_INVALID_NS;
	for (uint32_t nsid = 1; nsid <= subsystem->opts.max_namespaces; nsid++) {
		const struct nvl_ns *ns = nvl_ctrlr_find_ns(ctrlr, nsid);

		if (!ns || !(all || nsid == req->cmd.nsid))
			continue;
		nvl_ns_add_usage(ns, &usage);
		nvl_health_merge(&worst, &ns->health);
		worst.critical_warning |= warnings_for(ctrlr, &ns->health);
	}
	/* A drive counts the errors that our commands have met too, so the two are not added. */
	worst.media_errors = NVL_MAX(worst.media_errors, usage.media_errors);

	struct nvl_health_page page = {
		.data_units_read = { (usage.bytes_read + DATA_UNIT - 1) / DATA_UNIT },
		.data_units_written = { (usage.bytes_written + DATA_UNIT - 1) / DATA_UNIT },
		.host_read_commands = { usage.reads },
		.host_write_commands = { usage.writes },
		.error_log_entries = { ctrlr->error_count },
	};

	nvl_health_fill_page(&worst, &page);
	nvl_log_append(window, &page, sizeof(page));
	return NVL_SC_SUCCESS;
}
