#include "model_drive.h"

#include "util/clock.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct model_drive drive;
struct model_news news;
struct nvl_nvme_ctrlr *ctrlr;
uint64_t now;
struct nvl_nvme_io ios[IOS];
unsigned completions[IOS];

static void forget_commands(void)
{
	memset(drive.holds, 0, sizeof(drive.holds));
	drive.done_count[0] = drive.done_count[1] = 0;
	drive.enabled = drive.fatal = drive.shut_down = drive.has_event_request = false;
	drive.stalls = drive.stalls_for_good;
}

static uint32_t model_read32(NVL_UNUSED struct nvl_nvme_ctrlr *unused, enum nvl_register reg)
{
	CHECK(drive.open);
	if (drive.gone)
		return NVL_NVME_GONE;

	uint32_t value;

	if (drive.on_read && drive.on_read(reg, &value))
		return value;
	if (reg == NVL_REG_CSTS)
		return drive.enabled | (drive.fatal ? NVL_CSTS_FATAL : 0) |
		       (drive.shut_down ? NVL_CSTS_SHUT_DOWN : 0);
	if (reg == NVL_REG_CAP + 4)
		return (uint32_t)(drive.cap >> 32);
	return reg == NVL_REG_CAP ? (uint32_t)drive.cap : reg == NVL_REG_CC && drive.enabled;
}

static void model_write32(NVL_UNUSED struct nvl_nvme_ctrlr *unused, enum nvl_register reg, uint32_t value)
{
	CHECK(drive.open && reg == NVL_REG_CC);
	if (value & NVL_CC_ENABLE)
		drive.enabled = true;
	else if (!drive.ignores_disable)
		forget_commands();
	drive.shut_down = value & NVL_CC_SHUTDOWN;
	drive.configured_at = nvl_clock_now();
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

void answer(uint16_t qid, uint16_t cid, uint16_t status)
{
	if (qid)
		drive.holds[cid] = false;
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
	} else if (sqe->opcode == NVL_OPC_IDENTIFY && sqe->cdw10 == NVL_CNS_NS) {
		ns->nsze = drive.blocks;
		ns->lbaf[0].lbads = 9;
	} else if (sqe->opcode == NVL_OPC_GET_LOG && sqe->log.lid == NVL_PAGE_HEALTH) {
		((struct nvl_health_page *)data)->power_cycles[0] = drive.power_cycles;
	} else if (sqe->opcode == NVL_OPC_ABORT && drive.obeys_abort) {
		CHECK((sqe->cdw10 & 0xffff) == 1 && drive.holds[victim]);
		answer(1, victim, NVL_SC_ABORT_REQUESTED | NVL_SC_DNR);
		drive.stalls = false;
	}
	if (drive.on_admin && drive.on_admin(sqe, data))
		return;
	if (sqe->opcode == NVL_OPC_ASYNC_EVENT)
		drive.has_event_request = true;
	else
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
	if (drive.on_io && drive.on_io(sqe, data))
		return;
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

static bool model_peek(NVL_UNUSED struct nvl_nvme_queue *queue, uint16_t cid, struct nvl_cqe *cqe)
{
	for (unsigned i = 0; i < drive.done_count[0]; i++) {
		*cqe = drive.done[0][i];
		if (cqe->cid == cid)
			return true;
	}
	return false;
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
	.peek = model_peek,
};

static void visit(NVL_UNUSED struct nvl_nvme_user *user, nvl_nvme_queue_fn *fn, void *arg)
{
	fn(ctrlr->queues[0], now, arg);
}

static void take_news(NVL_UNUSED struct nvl_nvme_watcher *watcher, enum nvl_nvme_news what)
{
	if (what == NVL_NVME_LOST_WRITES)
		news.losses++;
	else if (what != NVL_NVME_HEALTH)
		news.is_unavailable = what == NVL_NVME_UNAVAILABLE;
}

void plug_in(enum nvl_timeout_action action, uint64_t timeout)
{
	drive = (typeof(drive)){ .serial = "first",
				 .blocks = 1000,
				 .cap = NVL_CAP_NVM_COMMANDS | (ENTRIES - 1) };
	ctrlr = nvl_alloc_lines(sizeof(*ctrlr));
	ctrlr->transport = &model;
	ctrlr->opts = (struct nvl_nvme_opts){ .action_on_timeout = action,
					      .timeout_us = timeout / USEC,
					      .bdev_retry_count = 2 };
}

int attach_drive(struct nvl_error *err)
{
	static struct nvl_nvme_user user = { .visit = visit };
	int rc = model_open(ctrlr, "", err) ?: nvl_nvme_start(ctrlr, 1, &(int){ -1 }, err);

	if (rc)
		return rc;
	ctrlr->monitor.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	ctrlr->monitor.user = &user;
	news = (typeof(news)){ .watcher.notify = take_news };
	nvl_nvme_watch(ctrlr, &ctrlr->id.ns[0], &news.watcher);
	return 0;
}

void begin(enum nvl_timeout_action action, uint64_t timeout)
{
	plug_in(action, timeout);
	if (attach_drive(NULL))
		abort();
}

void examine(void)
{
	pthread_mutex_lock(&ctrlr->monitor.lock);
	nvl_nvme_tend(ctrlr);
	pthread_mutex_unlock(&ctrlr->monitor.lock);
}

void end_drive(void)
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

void submit(unsigned count, uint8_t opcode)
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

void pass(uint64_t time)
{
	for (uint64_t until = now + time; now < until; now += 10 * MSEC) {
		nvl_nvme_ring(ctrlr->queues[0]);
		nvl_nvme_poll(ctrlr->queues[0], now);
		if (!eventfd_read(ctrlr->monitor.wake_fd, &(eventfd_t){ 0 }))
			examine();
	}
}

bool all_ended_with(unsigned count, uint16_t status)
{
	for (unsigned i = 0; i < count; i++)
		if (completions[i] != 1 || (ios[i].status & NVL_SC_MASK) != status)
			return false;
	return true;
}

bool gives(uint8_t opcode, uint16_t status)
{
	submit(1, opcode);
	pass(SEC);
	return all_ended_with(1, status);
}
