/* The hosts. They are strict: every failure and every closed connection needs a cause that the run gave. */
#pragma once

#include "config.h"
#include "pdu/writer.h"
#include "wire.h"

#define SIM_QUEUES 4 /* of a host, with its admin queue */
#define SIM_DISCOVERY SIM_SUBSYSTEMS
/* A command ID is a serial number above the index of its slot, so a stray completion finds no command. */
#define SIM_SERIALS (65536 / SIM_QUEUE_SIZE)

struct sim_command;
typedef void sim_completion(struct sim_queue *queue, struct sim_command *command);

enum sim_pairing { SIM_NOT_FUSED, SIM_PAIRED, SIM_MISMATCHED, SIM_ALONE };

struct sim_command {
	struct nvl_sqe sqe;
	sim_completion *done;
	uint16_t status; /* without its retry bits */
	uint64_t result;
	uint32_t began;	   /* a moment */
	uint32_t position; /* commands before it in its queue */
	uint64_t preempted_before;
	uint64_t sent_at, asked_at; /* the second, by its R2T */

	bool to_host, in_capsule, has_r2t, damaged, abort_sent;
	bool outlived_namespace; /* that was removed between its R2T and its last data */
	uint32_t asked;		 /* the moment of its R2T */
	uint16_t tag;
	uint32_t len, moved;

	struct sim_extent extent;
	uint32_t write;		   /* its number in the model, or 0 */
	struct sim_floors *floors; /* at its beginning, if it needs them */

	enum sim_pairing pairing;
	struct sim_command *partner; /* until one of them completes */
	uint16_t partner_status;
	uint8_t data[] __attribute__((aligned(8)));
};

enum sim_queue_phase { SIM_CLOSED, SIM_HANDSHAKE, SIM_CONNECTING, SIM_LIVE };

struct sim_queue {
	struct sim_host *host;
	uint16_t qid;
	enum sim_queue_phase phase;
	struct sim_wire *wire;
	struct nvl_pdu_format format; /* with the alignment that the host asked for */
	bool flow_control;
	uint32_t depth, outstanding, submitted;
	struct sim_command *commands[SIM_QUEUE_SIZE];

	bool at_fault, sent_bad_header;
	uint64_t withholds_until;
	uint64_t paused_at, paused_until; /* in whichever way */

	uint32_t last_live_wire;
	struct sim_extent lost_write; /* to be written anew; its count is 0 if there is none */
};

enum sim_host_phase { SIM_DOWN, SIM_STARTING, SIM_READY, SIM_RESETTING, SIM_SHUTTING_DOWN };

/* The logs that a notice names. The first is the discovery log, for a discovery controller. */
enum sim_log { SIM_LOG_NAMESPACES, SIM_LOG_ANA, SIM_LOG_RESERVATION, SIM_LOGS };

struct sim_host {
	struct sim_actor actor;
	unsigned index;
	unsigned credit; /* commands and connections that it may still start */
	uint64_t pace;

	/* Its association with a controller. */
	enum sim_host_phase phase;
	unsigned subsystem, port, queue_count;
	uint32_t began, phase_began; /* moments */
	uint32_t log_read_at[SIM_LOGS], log_changed_at[SIM_LOGS];
	uint16_t cntlid;
	uint64_t kato, keep_alive_due, poll_due, poll_pause;
	unsigned event_requests;
	bool must_read_log[SIM_LOGS];
	struct sim_switch cache_off;
	struct sim_floors at_shutdown;
	struct sim_queue queues[SIM_QUEUES];

	uint32_t last_serial;
	uint8_t abort_facts[SIM_SERIALS];
};
extern struct sim_host sim_hosts[SIM_HOSTS];

/* In host.c: connecting, and losing connections. */
void sim_hosts_start(void);
void sim_host_grant(struct sim_host *host, unsigned credit);
void sim_host_connect_queue(struct sim_queue *queue);
void sim_host_drop(struct sim_host *host, bool vanishes);
void sim_host_reset_queue(struct sim_queue *queue);
void sim_host_lose_queue(struct sim_queue *queue, const char *how);
bool sim_host_is_shut_out(const struct sim_host *host, uint32_t since);

static inline void sim_host_wake(struct sim_host *host)
{
	sim_wake_by(&host->actor, sim_now + host->pace);
}

static inline void sim_expect_notice(struct sim_host *host, enum sim_log log, uint32_t moment)
{
	host->log_changed_at[log] = NVL_MAX(host->log_changed_at[log], moment);
}

/* In queue.c: commands and the PDUs that carry them to the target. */
bool sim_queue_open(struct sim_queue *queue);
void sim_queue_close(struct sim_queue *queue, uint64_t delay);
struct sim_command *sim_command_new(uint8_t opcode, uint32_t len, sim_completion *done);
void sim_command_free(struct sim_command *command);
void sim_queue_submit(struct sim_queue *queue, struct sim_command *command);
void sim_queue_answer_r2ts(struct sim_queue *queue);

/* In replies.c. */
void sim_queue_receive(struct sim_queue *queue);

/* In admin.c. */
void sim_admin_enable(struct sim_host *host);
void sim_admin_disable(struct sim_host *host, enum sim_host_phase phase);
void sim_admin_tend(struct sim_host *host);
void sim_admin_submit_any(struct sim_host *host);
void sim_admin_check_abort(struct sim_host *host, const struct sim_command *completed);

/* In io.c. */
struct sim_command *sim_io_new(struct sim_queue *queue, uint8_t opcode, struct sim_extent extent,
			       uint32_t len);
void sim_io_submit_any(struct sim_queue *queue);

/* In verdict.c. */
sim_completion sim_io_judge;

/* In fused.c. It sends two commands. */
void sim_fused_submit_any(struct sim_queue *queue, struct sim_extent extent);

/* In reservations.c. */
void sim_reservation_submit_any(struct sim_queue *queue, unsigned volume);

/* In access.c. Whether the host may have seen and reached the namespace, and whether ANA may have barred it.
 */
bool sim_access_was_open(const struct sim_host *host, const struct sim_command *command);
bool sim_access_was_cut(const struct sim_host *host, const struct sim_command *command);
void sim_access_check_log(const struct sim_host *host, const struct sim_command *command);

/* In mishaps.c. */
void sim_cause_mishap(void);
bool sim_mishaps_are_over(void);
