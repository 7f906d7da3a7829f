/* Timeouts, resets and removal, against a transport that plays a drive with faults. */
#include "unit.h"

#include "nvme/transport.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define ENTRIES 4
#define TIMEOUT (2 * SEC)
#define IOS 6 /* more than the queue holds */

static struct nvl_nvme_ctrlr *ctrlr;
static uint64_t now;
static struct nvl_nvme_io ios[IOS];
static unsigned completions[IOS];

static struct {
	bool open, enabled, shut_down, fatal, gone, ignores_disable, has_hard_reset;
	bool stalls, stalls_for_good, obeys_abort;
	int release_fd;
	const char *serial;
	uint64_t blocks, power_cycles;
	bool holds[ENTRIES]; /* commands whose buffers it may still write to */
	uint64_t lba_of[ENTRIES];
	struct nvl_cqe done[2][ENTRIES];
	unsigned done_count[2];
} drive;

static void forget_commands(void)
{
	memset(drive.holds, 0, sizeof(drive.holds));
	drive.done_count[0] = drive.done_count[1] = 0;
	drive.enabled = drive.fatal = drive.shut_down = false;
	drive.stalls = drive.stalls_for_good;
}

static uint32_t model_read32(NVL_UNUSED struct nvl_nvme_ctrlr *unused, enum nvl_register reg)
{
	CHECK(drive.open);
	if (drive.gone)
		return NVL_NVME_GONE;
	if (reg == NVL_REG_CSTS)
		return drive.enabled | (drive.fatal ? NVL_CSTS_FATAL : 0) |
		       (drive.shut_down ? NVL_CSTS_SHUT_DOWN : 0);
	if (reg == NVL_REG_CAP + 4)
		return NVL_CAP_NVM_COMMANDS >> 32;
	return reg == NVL_REG_CAP ? ENTRIES - 1 : reg == NVL_REG_CC && drive.enabled;
}

static void model_write32(NVL_UNUSED struct nvl_nvme_ctrlr *unused, enum nvl_register reg, uint32_t value)
{
	CHECK(drive.open && reg == NVL_REG_CC);
	if (value & NVL_CC_ENABLE)
		drive.enabled = true;
	else if (!drive.ignores_disable)
		forget_commands();
	drive.shut_down = value & NVL_CC_SHUTDOWN;
}

static int model_open(NVL_UNUSED struct nvl_nvme_ctrlr *unused, const char *address, struct nvl_error *err)
{
	CHECK(!drive.open);
	if (drive.gone)
		return nvl_fail(err, ENODEV, "nothing is at %s", address);
	drive.open = true;
	drive.release_fd = eventfd(0, EFD_CLOEXEC);
	return 0;
}

static void model_close(NVL_UNUSED struct nvl_nvme_ctrlr *unused)
{
	CHECK(drive.open);
	drive.open = false;
	close(drive.release_fd);
	forget_commands();
}

static bool model_hard_reset(NVL_UNUSED struct nvl_nvme_ctrlr *unused)
{
	drive.ignores_disable &= !drive.has_hard_reset;
	return drive.has_hard_reset;
}

static int model_watched_fd(NVL_UNUSED struct nvl_nvme_ctrlr *unused)
{
	return drive.release_fd;
}

static struct nvl_nvme_queue *model_alloc_queue(struct nvl_nvme_ctrlr *owner, uint16_t qid, uint16_t entries,
						NVL_UNUSED int node)
{
	struct nvl_nvme_queue *queue = malloc(sizeof(*queue));

	*queue = (struct nvl_nvme_queue){
		.ctrlr = owner, .transport = owner->transport, .qid = qid, .entries = entries
	};
	return queue;
}

static int model_connect_queue(NVL_UNUSED struct nvl_nvme_queue *queue, NVL_UNUSED struct nvl_error *err)
{
	return 0;
}

static int model_disconnect_queue(NVL_UNUSED struct nvl_nvme_queue *queue)
{
	return 0;
}

static void model_free_queue(struct nvl_nvme_queue *queue)
{
	free(queue);
}

static void answer(uint16_t qid, uint16_t cid, uint16_t status)
{
	drive.holds[cid] &= !qid;
	drive.done[qid][drive.done_count[qid]++] =
		(struct nvl_cqe){ .cid = cid, .status = (uint16_t)(status << 1) };
}

static void run_admin(const struct nvl_sqe *sqe, void *data)
{
	struct nvl_id_ctrlr *id = data;
	struct nvl_id_ns *ns = data;
	uint16_t victim = sqe->cdw10 >> 16;

	if (sqe->opcode == NVL_OPC_IDENTIFY && sqe->cdw10 == NVL_CNS_CTRLR) {
		memset(id->sn, ' ', sizeof(id->sn));
		memcpy(id->sn, drive.serial, strlen(drive.serial));
		id->nn = 1;
		id->vwc = NVL_VWC_PRESENT;
	} else if (sqe->opcode == NVL_OPC_IDENTIFY) {
		ns->nsze = drive.blocks;
		ns->lbaf[0].lbads = 9;
	} else if (sqe->opcode == NVL_OPC_GET_LOG) {
		((struct nvl_health_page *)data)->power_cycles[0] = drive.power_cycles;
	} else if (sqe->opcode == NVL_OPC_ABORT && drive.obeys_abort) {
		CHECK((sqe->cdw10 & 0xffff) == 1 && drive.holds[victim]);
		answer(1, victim, NVL_SC_ABORT_REQUESTED | NVL_SC_DNR);
		drive.stalls = false;
	}
	answer(0, sqe->cid, 0);
}

static void model_submit(struct nvl_nvme_queue *queue, const struct nvl_sqe *sqe, void *data,
			 NVL_UNUSED uint32_t len)
{
	CHECK(drive.open);
	if (!queue->qid) {
		run_admin(sqe, data);
		return;
	}
	CHECK(!drive.holds[sqe->cid]);
	drive.holds[sqe->cid] = true;
	drive.lba_of[sqe->cid] = sqe->rw.slba;
	if (!drive.stalls && !drive.fatal && !drive.gone)
		answer(1, sqe->cid, 0);
}

static void model_ring(NVL_UNUSED struct nvl_nvme_queue *queue)
{
	CHECK(drive.open);
}

static unsigned model_reap(struct nvl_nvme_queue *queue, struct nvl_cqe *cqes, unsigned room)
{
	unsigned count = 0;

	CHECK(drive.open);
	while (count < room && drive.done_count[queue->qid])
		cqes[count++] = drive.done[queue->qid][--drive.done_count[queue->qid]];
	return count;
}

static const struct nvl_nvme_transport model = {
	.read32 = model_read32,
	.write32 = model_write32,
	.open = model_open,
	.close = model_close,
	.hard_reset = model_hard_reset,
	.watched_fd = model_watched_fd,
	.alloc_queue = model_alloc_queue,
	.connect_queue = model_connect_queue,
	.disconnect_queue = model_disconnect_queue,
	.free_queue = model_free_queue,
	.submit = model_submit,
	.ring = model_ring,
	.reap = model_reap,
};

static void visit(NVL_UNUSED struct nvl_nvme_user *user, nvl_nvme_queue_fn *fn, void *arg)
{
	fn(ctrlr->queues[0], now, arg);
}

static struct {
	struct nvl_nvme_watcher watcher;
	bool is_unavailable;
	unsigned losses;
} news;

static void take_news(NVL_UNUSED struct nvl_nvme_watcher *watcher, enum nvl_nvme_news what)
{
	if (what == NVL_NVME_LOST_WRITES)
		news.losses++;
	else
		news.is_unavailable = what == NVL_NVME_UNAVAILABLE;
}

/* The test's own thread plays the monitor. */
static void begin(enum nvl_timeout_action action, uint64_t timeout)
{
	static struct nvl_nvme_user user = { .visit = visit };

	drive = (typeof(drive)){ .serial = "first", .blocks = 1000 };
	ctrlr = nvl_alloc_lines(sizeof(*ctrlr));
	ctrlr->transport = &model;
	ctrlr->opts = (struct nvl_nvme_opts){ .action_on_timeout = action,
					      .timeout_us = timeout / USEC,
					      .bdev_retry_count = 2 };
	if (model_open(ctrlr, "", NULL) || nvl_nvme_start(ctrlr, 1, &(int){ -1 }, NULL))
		abort();
	ctrlr->monitor.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	ctrlr->monitor.user = &user;
	news = (typeof(news)){ .watcher.notify = take_news };
	nvl_nvme_watch(ctrlr, &ctrlr->id.ns[0], &news.watcher);
}

static void examine(void)
{
	pthread_mutex_lock(&ctrlr->monitor.lock);
	nvl_nvme_examine(ctrlr);
	pthread_mutex_unlock(&ctrlr->monitor.lock);
}

static void end(void)
{
	close(ctrlr->monitor.wake_fd);
	ctrlr->monitor.user = NULL;
	nvl_nvme_detach(ctrlr);
	CHECK(!drive.open);
}

static void note_completion(struct nvl_nvme_io *io)
{
	completions[io - ios]++;
	for (unsigned cid = 0; cid < ENTRIES; cid++)
		CHECK(!drive.holds[cid] || drive.lba_of[cid] != (uint64_t)(io - ios));
}

static void submit(unsigned count, uint8_t opcode)
{
	static uint8_t data[512];

	memset(completions, 0, sizeof(completions));
	for (unsigned i = 0; i < count; i++) {
		ios[i] = (struct nvl_nvme_io){ .ns = &ctrlr->id.ns[0],
					       .done = note_completion,
					       .opcode = opcode,
					       .lba = i,
					       .blocks = opcode != NVL_OPC_FLUSH,
					       .data = data };
		nvl_nvme_submit(ctrlr->queues[0], &ios[i], now);
	}
}

static void pass(uint64_t time)
{
	for (uint64_t until = now + time; now < until; now += 10 * MSEC) {
		nvl_nvme_ring(ctrlr->queues[0]);
		nvl_nvme_poll(ctrlr->queues[0], now);
		if (!eventfd_read(ctrlr->monitor.wake_fd, &(eventfd_t){ 0 }))
			examine();
	}
}

static bool all_ended_with(unsigned count, uint16_t status)
{
	for (unsigned i = 0; i < count; i++)
		if (completions[i] != 1 || (ios[i].status & NVL_SC_MASK) != status)
			return false;
	return true;
}

static bool gives(uint8_t opcode, uint16_t status)
{
	submit(1, opcode);
	pass(SEC);
	return all_ended_with(1, status);
}

static void stall(void)
{
	drive.stalls = true;
	submit(IOS, NVL_OPC_READ);
	pass(TIMEOUT - 100 * MSEC);
	CHECK(nvl_all_zero(completions, sizeof(completions)) && !ctrlr->resets && !ctrlr->aborts);
}

TEST(a_slow_command_is_left_alone_with_no_timeout_or_no_action)
{
	for (unsigned has_timeout = 0; has_timeout < 2; has_timeout++) {
		begin(has_timeout ? NVL_ON_TIMEOUT_NONE : NVL_ON_TIMEOUT_RESET, has_timeout * TIMEOUT);
		ctrlr->opts.ignores_silence = true;
		stall();
		pass(5 * TIMEOUT);
		CHECK(nvl_all_zero(completions, sizeof(completions)) && !ctrlr->resets && !ctrlr->aborts);
		end();
	}
}

TEST(a_timeout_resets_the_drive_and_every_command_is_issued_again)
{
	begin(NVL_ON_TIMEOUT_RESET, TIMEOUT);
	stall();
	pass(SEC);
	CHECK(all_ended_with(IOS, 0) && ctrlr->resets == 1 && !ctrlr->aborts && gives(NVL_OPC_FLUSH, 0));
	end();
}

TEST(an_abort_that_works_spares_the_reset)
{
	begin(NVL_ON_TIMEOUT_ABORT, TIMEOUT);
	drive.obeys_abort = true;
	stall();
	pass(2 * TIMEOUT);
	CHECK(all_ended_with(IOS, 0) && !ctrlr->resets && ctrlr->aborts == ENTRIES - 1);
	end();
}

TEST(an_abort_that_is_ignored_is_followed_by_a_reset)
{
	begin(NVL_ON_TIMEOUT_ABORT, TIMEOUT);
	stall();
	pass(SEC);
	CHECK(!ctrlr->resets && ctrlr->aborts == ENTRIES - 1);
	pass(TIMEOUT);
	CHECK(all_ended_with(IOS, 0) && ctrlr->resets == 1);
	end();
}

TEST(a_command_that_never_works_fails_after_its_retries)
{
	begin(NVL_ON_TIMEOUT_RESET, TIMEOUT);
	drive.stalls = drive.stalls_for_good = true;
	submit(1, NVL_OPC_READ);
	pass(10 * TIMEOUT);
	CHECK(all_ended_with(1, NVL_SC_QUEUE_DELETED) && ctrlr->resets == 3);
	end();
}

TEST(a_fatal_status_is_found_with_no_timeout_set)
{
	for (unsigned stubborn = 0; stubborn < 2; stubborn++) {
		begin(NVL_ON_TIMEOUT_NONE, 0);
		drive.fatal = true;
		drive.ignores_disable = drive.has_hard_reset = stubborn;
		submit(IOS, NVL_OPC_WRITE);
		pass(SEC);
		CHECK(all_ended_with(IOS, 0) && ctrlr->resets == 1);
		end();
	}
}

TEST(a_drive_that_cannot_be_stopped_is_closed_before_its_commands_fail)
{
	begin(NVL_ON_TIMEOUT_RESET, TIMEOUT);
	drive.ignores_disable = true;
	stall();
	pass(SEC);
	CHECK(all_ended_with(IOS, NVL_SC_PATH_ERROR) && !drive.open && ctrlr->state == NVL_NVME_FAILED);
	end();
}

TEST(registers_of_all_ones_fail_the_io_and_the_first_flush_after_the_return)
{
	struct nvl_error err;

	begin(NVL_ON_TIMEOUT_NONE, 0);
	CHECK(gives(NVL_OPC_WRITE, 0));
	drive.gone = true;
	submit(IOS, NVL_OPC_WRITE);
	pass(SEC);
	CHECK(all_ended_with(IOS, NVL_SC_PATH_ERROR) && !drive.open &&
	      gives(NVL_OPC_READ, NVL_SC_PATH_ERROR));
	CHECK(nvl_nvme_reset(ctrlr, "slot", &err) == -ENODEV);
	drive.gone = false;
	CHECK(news.is_unavailable && !nvl_nvme_reset(ctrlr, "slot", &err) && gives(NVL_OPC_READ, 0));
	CHECK(!news.is_unavailable && news.losses == 1);
	CHECK(gives(NVL_OPC_FLUSH, NVL_SC_WRITE_FAULT) && gives(NVL_OPC_FLUSH, 0));
	end();
}

TEST(a_drive_that_is_wanted_back_is_shut_down_and_only_itself_may_return)
{
	struct nvl_error err;

	begin(NVL_ON_TIMEOUT_NONE, 0);
	eventfd_write(drive.release_fd, 1);
	examine();
	CHECK(!drive.open && gives(NVL_OPC_WRITE, NVL_SC_PATH_ERROR));
	drive.serial = "second";
	CHECK(nvl_nvme_reset(ctrlr, "slot", &err) == -ESTALE && strstr(err.message, "second"));
	drive.serial = "first";
	drive.blocks--;
	CHECK(nvl_nvme_reset(ctrlr, "slot", &err) == -ESTALE && gives(NVL_OPC_WRITE, NVL_SC_PATH_ERROR));
	drive.blocks++;
	CHECK(!nvl_nvme_reset(ctrlr, "slot", &err) && gives(NVL_OPC_FLUSH, 0));
	end();
}

TEST(a_drive_that_has_lost_power_fails_the_next_flush_only_if_it_had_unflushed_writes)
{
	for (unsigned round = 0; round < 4; round++) {
		bool is_flushed = round & 1, counts_it = round & 2;

		begin(NVL_ON_TIMEOUT_NONE, 0);
		CHECK(gives(NVL_OPC_WRITE, 0) && (!is_flushed || gives(NVL_OPC_FLUSH, 0)));
		drive.power_cycles += counts_it;
		drive.fatal = counts_it;
		drive.enabled = counts_it;
		examine();
		CHECK(ctrlr->resets == 1 && news.losses == !is_flushed);
		CHECK(gives(NVL_OPC_FLUSH, is_flushed ? 0 : NVL_SC_WRITE_FAULT) && gives(NVL_OPC_FLUSH, 0));
		end();
	}
}

TEST(a_reset_loses_no_writes)
{
	begin(NVL_ON_TIMEOUT_NONE, 0);
	CHECK(gives(NVL_OPC_WRITE, 0));
	drive.fatal = true;
	examine();
	CHECK(ctrlr->resets == 1 && gives(NVL_OPC_FLUSH, 0) && !news.losses);
	end();
}

TEST(by_default_a_silent_drive_is_aborted_then_reset_then_failed_over_until_it_answers)
{
	begin(NVL_ON_TIMEOUT_NONE, 0);
	drive.stalls = drive.stalls_for_good = true;
	submit(1, NVL_OPC_READ);
	pass(7 * SEC);
	CHECK(!ctrlr->aborts);
	pass(SEC);
	CHECK(ctrlr->aborts == 1 && !completions[0]);
	pass(3 * SEC);
	CHECK(ctrlr->resets == 1 && !completions[0] && !news.is_unavailable);
	pass(8 * SEC);
	CHECK(all_ended_with(1, NVL_SC_PATH_ERROR) && ctrlr->resets == 2 && news.is_unavailable);
	drive.stalls = false;
	ctrlr->id.ns[0].care.next_check = 0;
	examine();
	pass(SEC);
	CHECK(!news.is_unavailable && gives(NVL_OPC_READ, 0));
	end();
}

TEST(by_default_a_flush_may_be_slow_and_gets_longer_after_each_reset)
{
	begin(NVL_ON_TIMEOUT_NONE, 0);
	for (unsigned round = 0; round < 2; round++) {
		drive.stalls = true;
		submit(1, NVL_OPC_FLUSH);
		pass((20 << round) * SEC);
		CHECK(!ctrlr->aborts && ctrlr->resets == round && !completions[0]);
		pass(SEC);
		CHECK(all_ended_with(1, NVL_SC_PATH_ERROR) && ctrlr->resets == round + 1);
		ctrlr->id.ns[0].care.next_check = 0;
		examine();
		pass(SEC);
	}
	end();
}

TEST(by_default_a_drive_that_is_slow_but_makes_progress_is_left_alone)
{
	begin(NVL_ON_TIMEOUT_NONE, 0);
	drive.stalls = true;
	submit(ENTRIES - 1, NVL_OPC_READ);
	for (uint16_t cid = 0; cid < ENTRIES - 1; cid++) {
		pass(6 * SEC);
		answer(1, cid, 0);
	}
	pass(SEC);
	CHECK(all_ended_with(ENTRIES - 1, 0) && !ctrlr->aborts && !ctrlr->resets);
	end();
}

TEST(a_stall_of_our_own_does_not_count_against_a_drive)
{
	for (uint64_t timeout = 0; timeout <= 3 * SEC; timeout += 3 * SEC) {
		begin(NVL_ON_TIMEOUT_RESET, timeout);
		drive.stalls = true;
		submit(1, NVL_OPC_READ);
		pass(SEC);
		now += 100 * SEC;
		pass(SEC);
		CHECK(!ctrlr->aborts && !ctrlr->resets);
		pass(7 * SEC);
		CHECK(ctrlr->resets > 0);
		drive.stalls = false;
		CHECK(!nvl_nvme_reset(ctrlr, "slot", &(struct nvl_error){ 0 }));
		pass(SEC);
		end();
	}
}

TEST(a_remote_controller_is_given_up_only_on_request)
{
	for (int32_t loss_timeout = 0; loss_timeout < 2; loss_timeout++) {
		begin(NVL_ON_TIMEOUT_NONE, 0);
		ctrlr->opts.ctrlr_loss_timeout_sec = loss_timeout;
		drive.gone = true;
		pthread_mutex_lock(&ctrlr->monitor.lock);
		CHECK(nvl_nvme_reset_remote(ctrlr, &(struct nvl_error){ 0 }) == -ENODEV);
		ctrlr->link.lost_at = ctrlr->link.next_attempt = ctrlr->fails_io_at =
			0; /* when the machine booted */
		nvl_nvme_examine_remote(ctrlr);
		pthread_mutex_unlock(&ctrlr->monitor.lock);
		CHECK(ctrlr->state == (loss_timeout ? NVL_NVME_FAILED : NVL_NVME_RESETTING));
		submit(1, NVL_OPC_READ);
		CHECK(news.is_unavailable && all_ended_with(1, NVL_SC_PATH_ERROR));
		end();
	}
}
