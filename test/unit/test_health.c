/* A PCIe drive's logs and events, on the model drive. */
#include "nvme/events.h"
#include "util/clock.h"

#include "model_drive.h"

#define NAMESPACES_CHANGED 0x040002U
#define SPARE_LOW 0x020201U
#define PERSISTENT_ERROR 0x010300U

static struct {
	uint8_t warnings, block_shift;
	uint64_t eui64;
	uint32_t oaes, dmrsl, enabled_events;
	bool holds_logs;
	unsigned log_reads[NVL_PAGE_FIRMWARE + 1], writes;
} unit;

static bool on_admin(const struct nvl_sqe *sqe, void *data)
{
	if (sqe->opcode == NVL_OPC_IDENTIFY && sqe->cdw10 == NVL_CNS_CTRLR)
		((struct nvl_id_ctrlr *)data)->oaes = unit.oaes;
	if (sqe->opcode == NVL_OPC_IDENTIFY && sqe->cdw10 == NVL_CNS_NS) {
		((struct nvl_id_ns *)data)->lbaf[0].lbads = unit.block_shift;
		memcpy(((struct nvl_id_ns *)data)->eui64, &unit.eui64, sizeof(unit.eui64));
	}
	if (sqe->opcode == NVL_OPC_IDENTIFY && sqe->cdw10 == NVL_CNS_SET_CTRLR)
		((struct nvl_id_ctrlr_nvm *)data)->dmrsl = unit.dmrsl;
	if (sqe->opcode == NVL_OPC_IDENTIFY && sqe->cdw10 == NVL_CNS_ACTIVE_LIST)
		*(uint32_t *)data = 1;
	if (sqe->opcode == NVL_OPC_SET_FEATURES && sqe->cdw10 == NVL_FEAT_EVENTS)
		unit.enabled_events = sqe->cdw11;
	if (sqe->opcode == NVL_OPC_GET_LOG && sqe->log.lid == NVL_PAGE_CHANGED_NS)
		*(uint32_t *)data = 1;
	if (sqe->opcode != NVL_OPC_GET_LOG || sqe->cid != NVL_NVME_QUERY_CID)
		return false;
	unit.log_reads[sqe->log.lid]++;
	if (sqe->log.lid == NVL_PAGE_HEALTH)
		((struct nvl_health_page *)data)->critical_warning = unit.warnings;
	return unit.holds_logs;
}

static bool on_io(const struct nvl_sqe *sqe, NVL_UNUSED void *data)
{
	unit.writes += sqe->opcode == NVL_OPC_WRITE;
	return false;
}

static void begin_offering(uint32_t oaes)
{
	unit = (typeof(unit)){ .block_shift = 9, .oaes = oaes };
	plug_in(NVL_ON_TIMEOUT_NONE, 0);
	drive.on_admin = on_admin;
	drive.on_io = on_io;
	CHECK(!attach_drive(NULL));
}

/* The monitor is not woken, since the drive raises no interrupt. It also skips its pauses between events. */
static void post_event(uint32_t result, uint16_t status)
{
	CHECK(drive.has_event_request);
	drive.has_event_request = false;
	answer(0, NVL_NVME_EVENT_CID, status);
	drive.done[0][drive.done_count[0] - 1].result = result;
	ctrlr->link.next_event = ctrlr->health.began_at = 0;
	now += MSEC;
}

static void settle(void)
{
	examine();
	pass(SEC);
}

static uint8_t known_warnings(void)
{
	struct nvl_nvme_logs logs;

	nvl_nvme_get_logs(ctrlr, &logs);
	return logs.smart.critical_warning;
}

static bool all_logs_were_read(unsigned times)
{
	return unit.log_reads[NVL_PAGE_HEALTH] == times && unit.log_reads[NVL_PAGE_ERRORS] == times &&
	       unit.log_reads[NVL_PAGE_FIRMWARE] == times;
}

TEST(the_logs_are_read_at_the_attach_regularly_after_an_event_and_after_a_reset)
{
	begin_offering(0);
	CHECK(all_logs_were_read(1) && unit.enabled_events == NVL_WARNINGS_OF_MEDIA);
	CHECK(ctrlr->health.due == ctrlr->health.began_at + 30 * SEC);
	ctrlr->health.due = nvl_clock_now();
	settle();
	CHECK(all_logs_were_read(2));
	unit.warnings = NVL_WARNING_SPARE;
	post_event(SPARE_LOW, 0);
	CHECK(gives(NVL_OPC_READ, 0)); /* which wakes the monitor */
	CHECK(all_logs_were_read(3) && known_warnings() == NVL_WARNING_SPARE && drive.has_event_request);
	unit.warnings = 0;
	drive.fatal = true;
	settle();
	CHECK(all_logs_were_read(4) && !known_warnings() && drive.has_event_request);
	end_drive();
}

TEST(a_drive_that_repeats_an_event_is_read_ever_more_seldom)
{
	begin_offering(0);
	for (unsigned i = 0; i < 12; i++) {
		post_event(SPARE_LOW, 0);
		settle();
	}
	CHECK(ctrlr->health.event_pause == 30 * SEC);
	unit.warnings = NVL_WARNING_TEMPERATURE;
	ctrlr->health.due = 0;
	settle();
	CHECK(ctrlr->health.event_pause < SEC);
	end_drive();
}

TEST(a_log_that_is_not_answered_is_sent_once_and_needs_no_reset)
{
	begin_offering(0);
	unit.holds_logs = true;
	for (unsigned i = 0; i < 3; i++) {
		ctrlr->health.due = 0;
		settle();
		CHECK(gives(NVL_OPC_WRITE, 0) && !ctrlr->resets && unit.log_reads[NVL_PAGE_HEALTH] == 2);
	}
	unit.holds_logs = false;
	unit.warnings = NVL_WARNING_READ_ONLY;
	drive.fatal = true;
	settle();
	CHECK(known_warnings() == NVL_WARNING_READ_ONLY);
	end_drive();
}

static void count_end(struct nvl_nvme_query *query)
{
	query->len = 0;
}

TEST(an_answer_that_comes_after_its_deadline_does_not_touch_the_callers_memory)
{
	uint8_t data[512] = { 7 };
	struct nvl_nvme_query query = { .sqe = { .opcode = NVL_OPC_GET_LOG, .log.lid = NVL_PAGE_HEALTH },
					.data = data,
					.len = sizeof(data),
					.deadline = NVL_NVME_NEVER,
					.done = count_end };

	begin_offering(0);
	nvl_nvme_open_queries(ctrlr, true);
	unit.holds_logs = true;
	CHECK(!nvl_nvme_submit_query(ctrlr, &query));
	settle();
	CHECK(query.len);
	query.deadline = nvl_clock_now();
	settle();
	CHECK(!query.len && query.status == NVL_SC_INTERRUPTED);
	answer(0, NVL_NVME_QUERY_CID, 0);
	settle();
	CHECK(data[0] == 7 && !ctrlr->queries.buffer);
	end_drive();
}

TEST(an_event_request_that_fails_is_sent_again_later_unless_it_would_fail_again)
{
	begin_offering(0);
	post_event(0, NVL_SC_INTERNAL);
	settle();
	CHECK(!drive.has_event_request);
	ctrlr->link.next_event = 0;
	settle();
	post_event(0, NVL_SC_EVENT_LIMIT | NVL_SC_DNR);
	settle();
	CHECK(nvl_nvme_event_due(ctrlr) == NVL_NVME_NEVER && !drive.has_event_request);
	end_drive();
}

TEST(a_persistent_internal_error_resets_the_drive)
{
	begin_offering(0);
	post_event(PERSISTENT_ERROR, 0);
	settle();
	CHECK(ctrlr->resets == 1 && drive.has_event_request && gives(NVL_OPC_WRITE, 0));
	end_drive();
}

TEST(no_write_goes_to_a_namespace_that_the_other_port_has_changed)
{
	for (unsigned change = 0; change < 4; change++) {
		begin_offering(NVL_EVENT_NS_CHANGED);
		CHECK(unit.enabled_events & NVL_EVENT_NS_CHANGED);
		unit.block_shift = change == 0 ? 12 : 9;
		unit.eui64 = change == 1;
		drive.blocks = change == 2 ? 999 : change == 3 ? 0 : 1000;
		post_event(NAMESPACES_CHANGED, 0);
		CHECK(gives(NVL_OPC_WRITE, NVL_SC_PATH_ERROR) && !unit.writes && news.is_unavailable);
		CHECK(!ctrlr->resets && ctrlr->id.ns_count == (change == 3 ? 1 : 2));

		/* Only one that was merely detached still has its data when it looks as before. */
		unit.block_shift = 9;
		unit.eui64 = 0;
		drive.blocks = 1000;
		post_event(NAMESPACES_CHANGED, 0);
		settle();
		CHECK(gives(NVL_OPC_WRITE, change == 3 ? 0 : NVL_SC_PATH_ERROR));
		end_drive();
	}
}

TEST(a_lower_limit_for_deallocation_is_followed)
{
	begin_offering(NVL_EVENT_NS_CHANGED);
	ctrlr->version = 0x10400;
	unit.dmrsl = 100;
	post_event(NAMESPACES_CHANGED, 0);
	CHECK(gives(NVL_OPC_WRITE, 0) && !ctrlr->resets && ctrlr->id.max_unmap_blocks == 100);
	end_drive();
}

TEST(a_namespace_that_has_grown_goes_on_after_a_pause)
{
	begin_offering(NVL_EVENT_NS_CHANGED);
	drive.blocks = 2000;
	post_event(NAMESPACES_CHANGED, 0);
	submit(IOS, NVL_OPC_WRITE);
	CHECK(!unit.writes);
	pass(SEC);
	CHECK(all_ended_with(IOS, 0) && ctrlr->id.ns[0].blocks == 2000 && ctrlr->id.ns_count == 1);
	end_drive();
}

TEST(a_failed_command_is_not_sent_again_to_a_namespace_that_has_changed)
{
	for (unsigned has_notice = 0; has_notice < 2; has_notice++) {
		begin_offering(has_notice ? NVL_EVENT_NS_CHANGED : 0);
		drive.stalls = true;
		submit(1, NVL_OPC_WRITE);
		drive.stalls = false;
		unit.block_shift = 12;
		answer(1, 0, has_notice ? NVL_SC_INTERNAL : NVL_SC_FORMAT_IN_PROGRESS);
		if (has_notice)
			post_event(NAMESPACES_CHANGED, 0);
		pass(SEC);
		CHECK(all_ended_with(1, NVL_SC_PATH_ERROR) && ctrlr->id.ns[0].gone);
		CHECK(gives(NVL_OPC_WRITE, NVL_SC_PATH_ERROR) && unit.writes == 1);
		end_drive();
	}
}

TEST(a_change_that_only_a_reset_reveals_costs_only_that_namespace)
{
	begin_offering(0);
	unit.block_shift = 12;
	drive.fatal = true;
	settle();
	CHECK(ctrlr->state == NVL_NVME_ENABLED && gives(NVL_OPC_WRITE, NVL_SC_PATH_ERROR) && !unit.writes);
	end_drive();
}
