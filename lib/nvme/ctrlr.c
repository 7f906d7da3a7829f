/* Bringing a controller up and shutting it down, whatever its transport. */
#include "nvme/transport.h"

#include "env/memory.h"
#include "nvme/availability.h"
#include "nvme/checks.h"
#include "nvme/events.h"
#include "nvme/own_stalls.h"
#include "util/clock.h"
#include "util/log.h"

#include <stdlib.h>

#define IO_ENTRIES 512U
/* Microsoft's virtual drives take only an admin queue that fills whole pages. */
#define PCIE_ADMIN_ENTRIES (NVL_NVME_PAGE / sizeof(struct nvl_sqe))
#define READY_TIMEOUT_UNIT (500 * MSEC)
#define READY_TIMEOUT_MAX (600 * SEC)
#define SHUTDOWN_TIMEOUT_MIN (30 * SEC)
#define SHUTDOWN_TIMEOUT_MAX (120 * SEC)
/* The longest that Linux or SPDK waits for either quirk. */
#define QUIRK_PAUSE (2500 * MSEC)

static int fail_unresponsive(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	const char *error = nvl_load(ctrlr->link.error);

	return nvl_fail(err, ENODEV, "%s %s does not respond: %s", NVL_NVME_TITLE(ctrlr),
			error ? error : "it may have been removed");
}

/* Reads CSTS. Returns whether the wait for CSTS.RDY to equal `ready` is over. */
static bool poll_ready(struct nvl_nvme_ctrlr *ctrlr, bool ready, uint32_t *status)
{
	nvl_nvme_limit_waiting(ctrlr);
	*status = nvl_nvme_read_status(ctrlr);
	if (*status == NVL_NVME_GONE || (*status & NVL_CSTS_READY) == ready)
		return true;
	return (ready && *status & NVL_CSTS_FATAL) || nvl_nvme_is_cancelled(ctrlr);
}

/* CAP.TO ends at 128 s, and CRTO goes further. Some drives state less in CRTO, so the larger counts. */
static uint64_t ready_timeout(struct nvl_nvme_ctrlr *ctrlr, bool ready)
{
	uint32_t units = ctrlr->cap >> NVL_CAP_TIMEOUT_SHIFT & 0xff;
	uint32_t with_media = ready && ctrlr->cap & NVL_CAP_CRWMS
				      ? ctrlr->transport->read32(ctrlr, NVL_REG_CRTO) & 0xffff
				      : 0;

	return NVL_MIN((NVL_MAX(units, with_media) + 1) * READY_TIMEOUT_UNIT, READY_TIMEOUT_MAX);
}

static int wait_for_ready(struct nvl_nvme_ctrlr *ctrlr, bool ready, struct nvl_error *err)
{
	uint64_t timeout = ready_timeout(ctrlr, ready);
	uint32_t status;

	nvl_nvme_wait_until(ctrlr, poll_ready(ctrlr, ready, &status), timeout);
	if (status == NVL_NVME_GONE)
		return fail_unresponsive(ctrlr, err);
	if ((status & NVL_CSTS_READY) != ready || (ready && status & NVL_CSTS_FATAL))
		return nvl_fail(err, EIO, "%s %s did not %s (controller status %#x)", NVL_NVME_TITLE(ctrlr),
				ready ? "become ready" : "stop", status);
	return 0;
}

void nvl_nvme_pause_for(struct nvl_nvme_ctrlr *ctrlr, enum nvl_nvme_quirk quirk)
{
	if (ctrlr->quirks & quirk)
		nvl_nvme_wait_until(ctrlr, (nvl_nvme_limit_waiting(ctrlr), false), QUIRK_PAUSE);
}

static int disable(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	/* If a previous owner has begun to enable the controller, it must become ready before it may be
	 * disabled. */
	bool was_enabled = ctrlr->transport->read32(ctrlr, NVL_REG_CC) & NVL_CC_ENABLE;

	if (was_enabled)
		wait_for_ready(ctrlr, true, NULL);
	ctrlr->transport->write32(ctrlr, NVL_REG_CC, 0);
	if (was_enabled)
		nvl_nvme_pause_for(ctrlr, NVL_QUIRK_PAUSE_AFTER_DISABLE);
	return wait_for_ready(ctrlr, false, err);
}

static int enable(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	int rc = ctrlr->transport->is_fabric ? 0 : ctrlr->transport->connect_queue(ctrlr->admin, err);

	if (rc)
		return rc;
	ctrlr->transport->write32(ctrlr, NVL_REG_CC, NVL_CC_ENTRY_SIZES);
	ctrlr->transport->write32(ctrlr, NVL_REG_CC, NVL_CC_ENTRY_SIZES | NVL_CC_ENABLE);
	return wait_for_ready(ctrlr, true, err);
}

static int disable_and_enable(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	int rc = disable(ctrlr, err);

	ctrlr->is_stopped |= !rc;
	return rc ? rc : enable(ctrlr, err);
}

static int enable_remote(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	int rc = enable(ctrlr, err);

	nvl_nvme_plan_keep_alive(ctrlr);
	return rc;
}

static int reset_registers(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	if (ctrlr->transport->is_fabric)
		return enable_remote(ctrlr, err);

	int rc = disable_and_enable(ctrlr, err);

	if (rc != -EIO)
		return rc;

	bool was_reset = ctrlr->transport->hard_reset(ctrlr);

	if (!was_reset)
		return rc;
	nvl_nvme_pause_for(ctrlr, NVL_QUIRK_PAUSE_AFTER_PCI_RESET);
	return disable_and_enable(ctrlr, err);
}

static int reset(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	int rc = reset_registers(ctrlr, err);

	return rc ? rc : nvl_nvme_enable_events(ctrlr, err);
}

static uint64_t read_cap(struct nvl_nvme_ctrlr *ctrlr)
{
	uint32_t low = ctrlr->transport->read32(ctrlr, NVL_REG_CAP);

	return (uint64_t)ctrlr->transport->read32(ctrlr, NVL_REG_CAP + 4) << 32 | low;
}

static int read_capabilities(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	ctrlr->cap = read_cap(ctrlr);
	ctrlr->version = ctrlr->transport->read32(ctrlr, NVL_REG_VS);
	if (ctrlr->version == NVL_NVME_GONE)
		return fail_unresponsive(ctrlr, err);
	if (!(ctrlr->cap & NVL_CAP_NVM_COMMANDS) || NVL_CAP_MIN_PAGE(ctrlr->cap) != NVL_NVME_PAGE ||
	    NVL_CAP_MAX_ENTRIES(ctrlr->cap) < 2)
		return nvl_fail(err, ENOTSUP,
				"%s %s lacks the NVM command set or 4 KiB pages (CAP %#" PRIx64 ")",
				NVL_NVME_TITLE(ctrlr), ctrlr->cap);
	return 0;
}

/* Lowers `*count` to the number of queues that the controller grants. */
static int request_queues(struct nvl_nvme_ctrlr *ctrlr, unsigned *count, struct nvl_error *err)
{
	struct nvl_sqe sqe = { .opcode = NVL_OPC_SET_FEATURES, .cdw10 = NVL_FEAT_QUEUES };
	uint32_t granted = 0;

	sqe.cdw11 = (*count - 1) << 16 | (*count - 1);

	int rc = nvl_nvme_end_predecessors(ctrlr, err);

	if (!rc)
		rc = nvl_nvme_admin(ctrlr, "the request for I/O queues", sqe, 0, &granted, err);
	if (!rc)
		*count = NVL_MIN(*count, NVL_MIN(granted & 0xffff, granted >> 16) + 1);
	return rc;
}

static int create_io_queues(struct nvl_nvme_ctrlr *ctrlr, unsigned count, const int *nodes,
			    struct nvl_error *err)
{
	uint32_t entries = ctrlr->opts.io_queue_size ? ctrlr->opts.io_queue_size : IO_ENTRIES;
	int rc = request_queues(ctrlr, &count, err);

	if (ctrlr->transport->is_fabric && ctrlr->id.max_commands)
		entries = NVL_MIN(entries, ctrlr->id.max_commands + 1U);
	entries = NVL_MIN(entries, NVL_CAP_MAX_ENTRIES(ctrlr->cap));
	for (unsigned i = 0; !rc && i < count; i++) {
		struct nvl_nvme_queue *queue =
			ctrlr->transport->alloc_queue(ctrlr, (uint16_t)(i + 1), (uint16_t)entries, nodes[i]);

		if (!queue)
			return nvl_fail_no_memory(err);
		ctrlr->queues[ctrlr->queue_count++] = queue;
		rc = nvl_nvme_queue_init(queue, nodes[i]) ? ctrlr->transport->connect_queue(queue, err)
							  : nvl_fail_no_memory(err);
	}
	return rc;
}

static int bring_up(struct nvl_nvme_ctrlr *ctrlr, unsigned queues, const int *nodes, struct nvl_error *err)
{
	int rc = read_capabilities(ctrlr, err);

	if (rc)
		return rc;
	if (!ctrlr->admin) /* CAP.MQES limits only I/O queues */
		ctrlr->admin = ctrlr->transport->alloc_queue(ctrlr, 0, PCIE_ADMIN_ENTRIES, ctrlr->node);
	if (!ctrlr->admin_data)
		ctrlr->admin_data = nvl_dma_alloc(NVL_IDENTIFY_SIZE, ctrlr->node);
	if (!ctrlr->admin || !ctrlr->admin_data)
		return nvl_fail_no_memory(err);
	rc = reset(ctrlr, err);
	if (!rc && strcmp(ctrlr->subnqn, NVL_DISCOVERY_NQN) != 0)
		rc = nvl_nvme_identify(ctrlr, &ctrlr->id, err);
	if (rc || !queues)
		return rc;
	if (!ctrlr->transport->is_fabric)
		ctrlr->power_events = nvl_nvme_count_power_events(ctrlr);
	if (!(ctrlr->id.oncs & NVL_ONCS_WRITE_ZEROES)) {
		ctrlr->zeroes = nvl_dma_alloc(NVL_NVME_MAX_TRANSFER, ctrlr->node);
		if (!ctrlr->zeroes)
			return nvl_fail_no_memory(err);
		memset(ctrlr->zeroes, 0, (size_t)NVL_NVME_MAX_TRANSFER);
	}
	return create_io_queues(ctrlr, queues, nodes, err);
}

/* New firmware may bring other capabilities. They must still allow the queues that exist. */
static int check_capabilities(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	int rc = read_capabilities(ctrlr, err);

	if (!rc && ctrlr->queue_count && NVL_CAP_MAX_ENTRIES(ctrlr->cap) < ctrlr->queues[0]->entries)
		return nvl_fail(err, ESTALE, "%s %s now allows queues of %u entries, not %u",
				NVL_NVME_TITLE(ctrlr), NVL_CAP_MAX_ENTRIES(ctrlr->cap),
				ctrlr->queues[0]->entries);
	return rc;
}

int nvl_nvme_restart(struct nvl_nvme_ctrlr *ctrlr, struct nvl_error *err)
{
	unsigned granted = ctrlr->queue_count;
	int rc = ctrlr->transport->is_fabric ? 0 : check_capabilities(ctrlr, err);

	if (!rc)
		rc = reset(ctrlr, err);
	if (!rc)
		rc = nvl_nvme_check_identity(ctrlr, err);
	if (!rc)
		rc = request_queues(ctrlr, &granted, err);
	if (!rc && granted < ctrlr->queue_count)
		rc = nvl_fail(err, ESTALE, "%s %s now has %u I/O queues, not %u", NVL_NVME_TITLE(ctrlr),
			      granted, ctrlr->queue_count);
	for (unsigned i = 0; !rc && i < ctrlr->queue_count; i++)
		rc = ctrlr->transport->connect_queue(ctrlr->queues[i], err);
	return rc;
}

void nvl_nvme_close(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->is_open)
		ctrlr->transport->close(ctrlr);
	ctrlr->is_open = false;
}

/* The transport is closed first, because until then the controller can still write to the memory that is
 * freed here. */
static void release(struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_nvme_close(ctrlr);
	nvl_nvme_free_checks(ctrlr);
	nvl_nvme_drop_running_query(ctrlr);
	nvl_nvme_free_raw(ctrlr);
	for (unsigned i = 0; i < ctrlr->queue_count; i++) {
		nvl_nvme_queue_destroy(ctrlr->queues[i]);
		ctrlr->transport->free_queue(ctrlr->queues[i]);
	}
	if (ctrlr->admin)
		ctrlr->transport->free_queue(ctrlr->admin);
	nvl_dma_free(ctrlr->admin_data, NVL_IDENTIFY_SIZE);
	nvl_dma_free(ctrlr->zeroes, (size_t)NVL_NVME_MAX_TRANSFER);
	free(ctrlr->link.large_data);
	free(ctrlr->path);
	free(ctrlr);
}

void nvl_nvme_init(struct nvl_nvme_ctrlr *ctrlr)
{
	pthread_mutex_init(&ctrlr->monitor.lock, NULL);
	pthread_mutex_init(&ctrlr->watch_lock, NULL);
	pthread_mutex_init(&ctrlr->health.lock, NULL);
	nvl_nvme_init_queries(&ctrlr->queries);
}

int nvl_nvme_start(struct nvl_nvme_ctrlr *ctrlr, unsigned queues, const int *nodes, struct nvl_error *err)
{
	nvl_nvme_init(ctrlr);
	ctrlr->is_open = true;
	nvl_nvme_pause_for(ctrlr, NVL_QUIRK_PAUSE_AFTER_PCI_RESET);

	int rc = bring_up(ctrlr, queues, nodes, err);

	if (rc)
		release(ctrlr);
	else
		nvl_nvme_read_first_logs(ctrlr);
	return rc;
}

/* Reads CSTS. Returns whether the shutdown has finished or failed. */
static bool poll_shutdown(struct nvl_nvme_ctrlr *ctrlr, uint32_t *status)
{
	*status = nvl_nvme_read_status(ctrlr);
	return *status & NVL_CSTS_FATAL || (*status & NVL_CSTS_SHUTDOWN) == NVL_CSTS_SHUT_DOWN;
}

bool nvl_nvme_shut_down(struct nvl_nvme_ctrlr *ctrlr)
{
	/* Stop sending Keep Alive, because a controller that is shutting down may refuse it. */
	ctrlr->link.next_keep_alive = NVL_NVME_NEVER;

	uint32_t status = nvl_nvme_read_status(ctrlr);

	if (status & NVL_CSTS_FATAL || !(status & NVL_CSTS_READY))
		return false;
	for (unsigned i = 0; i < ctrlr->queue_count; i++)
		if (ctrlr->transport->disconnect_queue(ctrlr->queues[i]))
			break;
	ctrlr->transport->write32(ctrlr, NVL_REG_CC,
				  NVL_CC_ENTRY_SIZES | NVL_CC_ENABLE | NVL_CC_SHUTDOWN_NORMAL);
	nvl_nvme_wait_until(
		ctrlr, poll_shutdown(ctrlr, &status),
		NVL_MIN(NVL_MAX(ctrlr->id.shutdown_us * USEC, SHUTDOWN_TIMEOUT_MIN), SHUTDOWN_TIMEOUT_MAX));
	if ((status & NVL_CSTS_SHUTDOWN) == NVL_CSTS_SHUT_DOWN)
		return true;
	nvl_warn("%s %s did not finish shutting down (controller status %#x)", NVL_NVME_TITLE(ctrlr), status);
	return false;
}

void nvl_nvme_detach(struct nvl_nvme_ctrlr *ctrlr)
{
	if (ctrlr->is_open)
		nvl_nvme_shut_down(ctrlr);
	release(ctrlr);
}
