/* Timeouts, resets and removal, against the model drive. */
#include "model_drive.h"

#include <sys/eventfd.h>

#define TIMEOUT (2 * SEC)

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
		end_drive();
	}
}

TEST(a_timeout_resets_the_drive_and_every_command_is_issued_again)
{
	begin(NVL_ON_TIMEOUT_RESET, TIMEOUT);
	stall();
	pass(SEC);
	CHECK(all_ended_with(IOS, 0) && ctrlr->resets == 1 && !ctrlr->aborts && gives(NVL_OPC_FLUSH, 0));
	end_drive();
}

TEST(an_abort_that_works_spares_the_reset)
{
	begin(NVL_ON_TIMEOUT_ABORT, TIMEOUT);
	drive.obeys_abort = true;
	stall();
	pass(2 * TIMEOUT);
	CHECK(all_ended_with(IOS, 0) && !ctrlr->resets && ctrlr->aborts == ENTRIES - 1);
	end_drive();
}

TEST(an_abort_that_is_ignored_is_followed_by_a_reset)
{
	begin(NVL_ON_TIMEOUT_ABORT, TIMEOUT);
	stall();
	pass(SEC);
	CHECK(!ctrlr->resets && ctrlr->aborts == ENTRIES - 1);
	pass(TIMEOUT);
	CHECK(all_ended_with(IOS, 0) && ctrlr->resets == 1);
	end_drive();
}

TEST(a_command_that_never_works_fails_after_its_retries)
{
	begin(NVL_ON_TIMEOUT_RESET, TIMEOUT);
	drive.stalls = drive.stalls_for_good = true;
	submit(1, NVL_OPC_READ);
	pass(10 * TIMEOUT);
	CHECK(all_ended_with(1, NVL_SC_QUEUE_DELETED) && ctrlr->resets == 3);
	end_drive();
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
		end_drive();
	}
}

TEST(a_drive_that_cannot_be_stopped_is_closed_before_its_commands_fail)
{
	begin(NVL_ON_TIMEOUT_RESET, TIMEOUT);
	drive.ignores_disable = true;
	stall();
	pass(SEC);
	CHECK(all_ended_with(IOS, NVL_SC_PATH_ERROR) && !drive.open && ctrlr->state == NVL_NVME_FAILED);
	end_drive();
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
	end_drive();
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
	end_drive();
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
		end_drive();
	}
}

TEST(a_reset_loses_no_writes)
{
	begin(NVL_ON_TIMEOUT_NONE, 0);
	CHECK(gives(NVL_OPC_WRITE, 0));
	drive.fatal = true;
	examine();
	CHECK(ctrlr->resets == 1 && gives(NVL_OPC_FLUSH, 0) && !news.losses);
	end_drive();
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
	end_drive();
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
	end_drive();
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
	end_drive();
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
		end_drive();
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
		end_drive();
	}
}
