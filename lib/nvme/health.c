#include "nvme/transport.h"

#include "nvme/availability.h"
#include "nvme/own_stalls.h"
#include "nvme/warnings.h"
#include "util/log.h"
#include "util/text.h"

#define PERIOD (30 * SEC)
#define FIRST_ROUND_PATIENCE (2 * SEC)
/* A drive may repeat an event each time that its log is read, for as long as the warning stands. So the
 * pause between the rounds that events cause doubles, until the warnings change. */
#define EVENT_PAUSE_MIN (50 * MSEC)

enum step { SMART, ERRORS, FIRMWARE, STEPS };

/* clang-format off */
#define LOG(page, field) \
	{ page, offsetof(struct nvl_nvme_logs, field), sizeof(((struct nvl_nvme_logs *)0)->field) }
/* clang-format on */

static const struct {
	uint8_t page;
	uint32_t offset, size;
} steps[STEPS] = {
	[SMART] = LOG(NVL_PAGE_HEALTH, smart),
	[ERRORS] = LOG(NVL_PAGE_ERRORS, errors),
	[FIRMWARE] = LOG(NVL_PAGE_FIRMWARE, firmware),
};

const char *nvl_nvme_get_firmware(struct nvl_nvme_ctrlr *ctrlr, char to[NVL_NVME_FIRMWARE_SIZE])
{
	pthread_mutex_lock(&ctrlr->health.lock);
	nvl_text_copy(to, NVL_NVME_FIRMWARE_SIZE, ctrlr->id.firmware);
	pthread_mutex_unlock(&ctrlr->health.lock);
	return to;
}

void nvl_nvme_note_firmware(struct nvl_nvme_ctrlr *ctrlr, const char *revision)
{
	if (!strcmp(ctrlr->id.firmware, revision))
		return;
	nvl_log_limited(NVL_LOG_NOTICE, "%s %s now runs firmware %s, not %s", NVL_NVME_TITLE(ctrlr), revision,
			ctrlr->id.firmware);
	pthread_mutex_lock(&ctrlr->health.lock);
	NVL_TEXT_COPY(ctrlr->id.firmware, revision);
	pthread_mutex_unlock(&ctrlr->health.lock);
}

void nvl_nvme_get_logs(struct nvl_nvme_ctrlr *ctrlr, struct nvl_nvme_logs *logs)
{
	pthread_mutex_lock(&ctrlr->health.lock);
	*logs = ctrlr->health.logs;
	pthread_mutex_unlock(&ctrlr->health.lock);
}

bool nvl_nvme_refresh_logs(struct nvl_nvme_ctrlr *ctrlr, uint64_t time)
{
	struct nvl_nvme_health *health = &ctrlr->health;

	pthread_mutex_lock(&health->lock);

	bool is_current = health->current_as_of >= time;

	health->wanted_as_of = NVL_MAX(health->wanted_as_of, time);
	pthread_mutex_unlock(&health->lock);
	if (!is_current)
		nvl_nvme_wake_monitor(ctrlr);
	return is_current || nvl_load(ctrlr->state) != NVL_NVME_ENABLED;
}

/* Only this thread writes `logs`, so it can read them without the lock. */
static void log_changes(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_health *health = &ctrlr->health;
	const struct nvl_health_page *old = &health->logs.smart, *now = &health->arriving.smart;
	uint64_t old_errors = nvl_counter_value(old->media_errors),
		 errors = nvl_counter_value(now->media_errors);

	nvl_log_warnings(nvl_nvme_noun(ctrlr), ctrlr->address, old->critical_warning, now->critical_warning);
	if (old->critical_warning != now->critical_warning)
		health->event_pause = EVENT_PAUSE_MIN;
	if (health->logs.read_at && errors > old_errors)
		nvl_warn_limited("%s %s counts %" PRIu64 " more media errors, %" PRIu64 " in all",
				 NVL_NVME_TITLE(ctrlr), errors - old_errors, errors);
}

static void publish(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_health *health = &ctrlr->health;

	if (health->step == SMART) {
		log_changes(ctrlr);
		health->arriving.read_at = nvl_clock_now();
	}
	pthread_mutex_lock(&health->lock);
	health->logs = health->arriving;
	pthread_mutex_unlock(&health->lock);
	if (health->step == SMART)
		nvl_nvme_announce_health(ctrlr);
}

static void end_round(struct nvl_nvme_health *health)
{
	health->is_reading = health->is_reported_slow = false;
	pthread_mutex_lock(&health->lock);
	health->current_as_of = health->began_at;
	pthread_mutex_unlock(&health->lock);
}

static void take_log(struct nvl_nvme_query *query);

static void ask_for_next_log(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_health *health = &ctrlr->health;

	while (health->step < STEPS && health->refused & 1U << health->step)
		health->step++;
	if (health->step == STEPS) {
		end_round(health);
		return;
	}

	uint32_t len = steps[health->step].size;

	if (health->step == ERRORS)
		len = NVL_MIN(len, (ctrlr->id.elpe + 1U) * (uint32_t)sizeof(struct nvl_error_entry));
	health->query = (struct nvl_nvme_query){
		.sqe = { .opcode = NVL_OPC_GET_LOG,
			 .nsid = NVL_NSID_ALL,
			 .log = { .lid = steps[health->step].page, .numdl = (uint16_t)(len / 4 - 1) } },
		.data = (char *)&health->arriving + steps[health->step].offset,
		.len = len,
		.deadline = NVL_NVME_NEVER,
		.done = take_log,
	};
	nvl_nvme_add_query(ctrlr, &health->query);
}

/* A log that the controller lacks is not asked for again, since each refusal adds to its error log. */
static void take_log(struct nvl_nvme_query *query)
{
	struct nvl_nvme_ctrlr *ctrlr = nvl_container_of(query, struct nvl_nvme_ctrlr, health.query);
	uint16_t code = query->status & NVL_SC_MASK;

	if (code == NVL_SC_INTERRUPTED) {
		end_round(&ctrlr->health);
		return;
	}
	if (!code)
		publish(ctrlr);
	else if (code == NVL_SC_INVALID_LOG || code == NVL_SC_INVALID_FIELD || code == NVL_SC_INVALID_OPCODE)
		ctrlr->health.refused |= 1U << ctrlr->health.step;
	ctrlr->health.step++;
	ask_for_next_log(ctrlr);
}

void nvl_nvme_restart_health(struct nvl_nvme_ctrlr *ctrlr)
{
	ctrlr->health.refused = 0;
	ctrlr->health.due = 0;
	ctrlr->health.event_pause = EVENT_PAUSE_MIN;
}

void nvl_nvme_note_health_event(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_health *health = &ctrlr->health;

	health->due = NVL_MIN(health->due, health->began_at + health->event_pause);
	health->event_pause = NVL_MIN(2 * health->event_pause, PERIOD);
}

static bool is_wanted(struct nvl_nvme_health *health)
{
	pthread_mutex_lock(&health->lock);

	bool is_behind = health->wanted_as_of > health->began_at;

	pthread_mutex_unlock(&health->lock);
	return is_behind;
}

/* A benchmark reads no logs, because some drives pause their I/O to gather them. */
static uint64_t next_round(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->state != NVL_NVME_ENABLED || ctrlr->health.is_reading || !ctrlr->queue_count)
		return NVL_NVME_NEVER;
	if (is_wanted(&ctrlr->health))
		return 0;
	return ctrlr->opts.serves_no_hosts ? NVL_NVME_NEVER : ctrlr->health.due;
}

uint64_t nvl_nvme_follow_health(struct nvl_nvme_ctrlr *ctrlr)
{
	struct nvl_nvme_health *health = &ctrlr->health;
	uint64_t now = nvl_clock_now();

	if (now >= next_round(ctrlr)) {
		health->is_reading = true;
		health->began_at = now;
		health->due = now + PERIOD;
		health->step = SMART;
		ask_for_next_log(ctrlr);
	}

	uint64_t next_poll = nvl_nvme_run_queries(ctrlr), next = next_round(ctrlr);

	if (health->is_reading && !health->is_reported_slow && now >= health->began_at + PERIOD) {
		health->is_reported_slow = true;
		nvl_warn_limited("%s %s does not answer Get Log Page, so its health is not known; "
				 "bdev_nvme_reset_controller may help",
				 NVL_NVME_TITLE(ctrlr));
	}
	return NVL_MIN(next_poll, next);
}

static bool poll_first_round(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->transport->is_fabric)
		nvl_nvme_keep_alive(ctrlr);
	nvl_nvme_follow_health(ctrlr);
	return !ctrlr->health.is_reading || nvl_load(ctrlr->link.error);
}

void nvl_nvme_read_first_logs(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_wait_until(ctrlr, poll_first_round(ctrlr), FIRST_ROUND_PATIENCE);
}
