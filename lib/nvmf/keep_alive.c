/* Keep Alive. A host's Keep Alive does two things: it restarts the countdown that ends a silent controller,
 * and it extends the controller's lease, without which no write starts.
 *
 * The two differ after a stall of the target. The countdown allows for the stall, so the host is not dropped.
 * But the host may have given up meanwhile, and have written newer data on another path, while its old writes
 * still lie unread in our sockets. The lease has then run out, and holds those writes until the host has
 * shown that it still waits for them.
 *
 * Linux up to 6.6 starts Keep Alive only once all its I/O queues are connected, which can take longer than
 * the timeout. So until a host's first Keep Alive, its progress with those queues counts instead. */
#include "nvmf/ctrlr.h"

#include "util/clock.h"

/* The Keep Alive timeout of a discovery controller whose host asks for none. Without it, an abandoned
 * controller would stay for ever. */
#define DISCOVERY_KATO_MS 120000U
#define KAS_UNIT_MS 100U
/* Keep Alives that follow each other more closely than this may have waited in the socket together. */
#define BACKLOG_TIME (50 * MSEC)

/* The first Keep Alive after the lease has run out may be as old as the writes, and so proves nothing. One
 * that follows it in good time was sent after the stall. */
static bool is_recent(struct nvl_ctrlr *ctrlr, uint64_t now, uint64_t timeout)
{
	if (now < nvl_load(ctrlr->lease_ends))
		return true;
	if (!ctrlr->doubted_at || now >= ctrlr->doubted_at + timeout)
		ctrlr->doubted_at = now;
	return now >= ctrlr->doubted_at + BACKLOG_TIME;
}

static void renew(struct nvl_qpair *admin, bool may_have_old_writes)
{
	struct nvl_ctrlr *ctrlr = admin->ctrlr;
	/* The turn's clock would miss a stall that began during this turn. */
	uint64_t now = nvl_clock_now(), timeout = ctrlr->kato * MSEC;

	nvl_assert_on_reactor(admin->group->reactor);
	nvl_qpair_expire_in(admin, timeout);
	if (timeout && may_have_old_writes && !is_recent(ctrlr, now, timeout))
		return;
	ctrlr->doubted_at = 0;

	uint64_t old_end = __atomic_exchange_n(&ctrlr->lease_ends, timeout ? now + timeout : UINT64_MAX,
					       __ATOMIC_SEQ_CST);

	/* The old lease may have run out only just now, so the clock is read again. */
	if (nvl_clock_now() < old_end)
		return;
	nvl_ctrlr_lock(ctrlr);
	nvl_ctrlr_retry_waiting(ctrlr);
	nvl_ctrlr_unlock(ctrlr);
}

void nvl_ctrlr_keep_alive(struct nvl_qpair *admin)
{
	renew(admin, true);
}

/* Linux opens the connections of all its queues before it sends the first Connect, and nothing on them names
 * the controller. The lease is not extended. */
void nvl_ctrlr_expect_io_queues(struct nvl_qpair *admin)
{
	struct nvl_ctrlr *ctrlr = admin->ctrlr;

	if (ctrlr->setup != NVL_SETUP_NOT_BEGUN || !ctrlr->kato)
		return;
	ctrlr->setup = NVL_SETUP_PREPARING;
	nvl_qpair_expire_in(admin, ctrlr->kato * MSEC + admin->transport->opts.handshake_timeout_sec * SEC);
}

void nvl_ctrlr_note_io_queue(struct nvl_qpair *admin)
{
	struct nvl_ctrlr *ctrlr = admin->ctrlr;

	if (ctrlr->setup != NVL_SETUP_PREPARING && ctrlr->setup != NVL_SETUP_CONNECTING)
		return;
	renew(admin, ctrlr->setup == NVL_SETUP_CONNECTING);
	ctrlr->setup = NVL_SETUP_CONNECTING;
}

void nvl_ctrlr_set_kato(struct nvl_qpair *admin, uint32_t milliseconds)
{
	const struct nvl_transport_opts *opts = &admin->transport->opts;
	uint64_t kato = milliseconds, least = nvl_load(opts->min_kato);
	uint64_t unit = (uint64_t)nvl_load(opts->kas) * KAS_UNIT_MS;

	if (!kato && admin->subsystem->is_discovery)
		kato = DISCOVERY_KATO_MS;
	if (kato)
		kato = kato <= least ? least : NVL_ROUND_UP(kato, unit);
	nvl_store(admin->ctrlr->kato, (uint32_t)NVL_MIN(kato, UINT32_MAX));
	nvl_ctrlr_keep_alive(admin);
}
