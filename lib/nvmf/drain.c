/* Making all paths inaccessible at once, so that hosts move to other targets. */
#include "nvmf/ctrlr.h"

void nvl_nvmf_set_drained(struct nvl_nvmf *nvmf, bool is_drained)
{
	pthread_mutex_lock(&nvmf->lock);
	nvl_store(nvmf->is_drained, is_drained);
	nvl_list_for_each(subsystem, &nvmf->subsystems, struct nvl_subsystem, link) {
		if (!subsystem->ana_groups)
			continue;
		subsystem->ana_changes++;
		nvl_list_for_each(ctrlr, &subsystem->ctrlrs, struct nvl_ctrlr, link) {
			nvl_ctrlr_update_views(ctrlr);
			nvl_ctrlr_raise_event(ctrlr, NVL_EVENT_ANA);
		}
	}
	pthread_mutex_unlock(&nvmf->lock);
}

const struct nvl_ns *nvl_nvmf_find_undrained(struct nvl_nvmf *nvmf)
{
	nvl_list_for_each(subsystem, &nvmf->subsystems, struct nvl_subsystem, link) {
		const struct nvl_ns *ns = subsystem->ana_groups ? nvl_subsystem_find_busy(subsystem) : NULL;

		if (ns)
			return ns;
	}
	return NULL;
}
