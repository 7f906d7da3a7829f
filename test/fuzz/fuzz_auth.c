/* DH-HMAC-CHAP between the real target and the initiator's steps. The input is a row of steps, which change
 * the messages of both ends on their way, and choose when the target's workers run. */
#include "host.h"
#include "scene.h"

#include "nvmf/auth.h"

#include <openssl/rand.h>

#define QUEUES (ROLE_NOT_ENABLED + 1)
#define STEPS_MAX 40

enum action { GO_ON, SEND, RECEIVE, PROBE, HOLD_WORK, HANG_UP, WAIT, MOVE, DISTURB, ACTIONS };
enum trait { WRONG_KEY = 1 << 0, TWO_WAY = 1 << 1, WRONG_CTRLR_KEY = 1 << 2, WITH_GROUP = 1 << 3 };

struct patch {
	uint16_t at;
	uint8_t count, value; /* so many bytes get this value */
};

/* seeds.py writes these too. The first two bytes of an input are the scene's options and the hosts' traits.
 */
struct step {
	uint8_t action, queue;
	uint16_t len; /* 0 for the right one */
	struct patch outward, inward;
};
NVL_WIRE_SIZE(struct step, 12);

static struct peer {
	struct host host;
	struct nvl_dhchap exchange;
	nvl_dhchap_step *next; /* for the answer to the message; NULL if none is due */
} peers[QUEUES];

static struct nvl_list jobs;
static bool holds_work;
static uint8_t traits;
static unsigned dice;

REPLACE(RAND_priv_bytes);
int fake_RAND_priv_bytes(unsigned char *data, int len)
{
	for (int i = 0; i < len; i++)
		data[i] = (unsigned char)pick(&dice, 256);
	return 1;
}

static void settle(void)
{
	for (bool any = true; any;) {
		machine_settle();
		any = !holds_work && !nvl_list_empty(&jobs);
		if (any)
			nvl_auth_compute(nvl_list_pop(&jobs));
		for (struct peer *peer = peers; peer < peers + QUEUES; peer++)
			any |= peer->host.wire && host_receive(&peer->host);
	}
}

static void release_work(void)
{
	holds_work = false;
	settle();
}

/* Whether it has succeeded by now. */
static bool execute(struct host *host, const struct nvl_sqe *sqe, const void *data, uint32_t len)
{
	const struct host_command *command = &host->commands[host->command_count];

	host_submit(host, sqe, data, len, len);
	settle();
	return !command->outstanding && !command->status;
}

static bool transfer(struct host *host, enum nvl_fabrics_type type, const void *data, uint32_t len)
{
	struct nvl_sqe sqe = { .opcode = NVL_OPC_FABRICS,
			       .fctype = type,
			       .sgl = { .length = len,
					.type = data ? NVL_SGL_IN_CAPSULE : NVL_SGL_TRANSPORT },
			       .cdw10 = NVL_AUTH_PROTOCOL,
			       .cdw11 = len };

	return execute(host, &sqe, data, data ? len : 0);
}

static void apply(const struct patch *patch, struct nvl_auth_message *message)
{
	size_t at = patch->at % sizeof(*message);

	memset((uint8_t *)message + at, patch->value, NVL_MIN(patch->count, sizeof(*message) - at));
}

static void begin(struct peer *peer)
{
	struct nvl_dhchap *exchange = &peer->exchange;

	*exchange = (struct nvl_dhchap){ .hostnqn = SCENE_HOST,
					 .subnqn = SCENE_NQN,
					 .host_secret = FAKE_SECRET,
					 .ctrlr_secret = FAKE_SECRET,
					 .digests = (traits >> 4 & NVL_DHCHAP_ALL_DIGESTS) ?: 1,
					 .groups = traits & WITH_GROUP ? SCENE_GROUPS : 1 };
	exchange->host_secret.bytes[0] ^= traits & WRONG_KEY;
	exchange->ctrlr_secret.bytes[0] ^= traits & WRONG_CTRLR_KEY;
	if (!(traits & TWO_WAY))
		exchange->ctrlr_secret.len = 0;
	nvl_dhchap_negotiate(exchange, 1);
	peer->next = nvl_dhchap_reply;
}

static bool send_message(struct peer *peer, const struct step *step)
{
	struct nvl_auth_message message = peer->exchange.message;

	apply(&step->outward, &message);
	return transfer(&peer->host, NVL_FC_AUTH_SEND, &message,
			step->len % sizeof(message) ?: peer->exchange.len);
}

/* The initiator's next message, and its next step. */
static void go_on(struct peer *peer, const struct step *step)
{
	nvl_dhchap_step *due = peer->next;

	peer->next = NULL;
	if (!send_message(peer, step) || !due ||
	    !transfer(&peer->host, NVL_FC_AUTH_RECEIVE, NULL, sizeof(peer->exchange.message))) {
		begin(peer);
		return;
	}
	nvl_dhchap_take(&peer->exchange, peer->host.last_data, sizeof(peer->host.last_data));
	apply(&step->inward, &peer->exchange.message);

	bool is_content = !due(&peer->exchange);

	if (is_content && due == nvl_dhchap_reply)
		peer->next = nvl_dhchap_verify_ctrlr;
	else if (is_content)
		REQUIRE(!(traits & TWO_WAY) || !(traits & WRONG_CTRLR_KEY),
			"the host trusts a target without its key");
	if (!peer->exchange.len)
		begin(peer);
}

/* On an admin queue it also lets I/O queues join. */
static void probe(struct host *host, bool is_io)
{
	struct nvl_sqe flush = { .opcode = NVL_OPC_FLUSH, .nsid = 1 };
	struct nvl_sqe enable = { .opcode = NVL_OPC_FABRICS,
				  .fctype = NVL_FC_PROPERTY_SET,
				  .property = { .ofst = NVL_REG_CC,
						.value = NVL_CC_ENABLE | NVL_CC_ENTRY_SIZES } };

	if (execute(host, is_io ? &flush : &enable, NULL, 0))
		REQUIRE(!(traits & WRONG_KEY), "a host without its key is served");
}

static void act_on_queue(enum action action, enum host_role role, const struct step *step)
{
	struct peer *peer = &peers[role];
	struct host *host = &peer->host;

	if (!host_is_open(host)) {
		if (host->wire)
			host->wire->hung_up = true;
		host_open(host, role, 0, peers[ROLE_ADMIN].host.cntlid);
		begin(peer);
	}
	if (!host->wire)
		return;
	if (action == GO_ON)
		go_on(peer, step);
	else if (action == SEND)
		send_message(peer, step);
	else if (action == RECEIVE)
		transfer(host, NVL_FC_AUTH_RECEIVE, NULL, step->len);
	else if (action == PROBE)
		probe(host, role == ROLE_IO_1 || role == ROLE_IO_2);
	else if (action == MOVE)
		host->wire->cpu = step->len % REACTORS;
	else
		host->wire->hung_up = true;
}

static void take_step(const struct step *step)
{
	enum action action = step->action % ACTIONS;

	if (action == HOLD_WORK) {
		holds_work = !holds_work;
	} else if (action == WAIT) {
		machine_wait(USEC << step->len % 28);
	} else if (action == DISTURB) {
		release_work(); /* a removal would wait for it */
		scene_give_keys(step->len);
	} else {
		act_on_queue(action, step->queue % QUEUES, step);
	}
	settle();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct step step;

	if (size < 2 + sizeof(step))
		return 0;
	nvl_list_init(&jobs);
	held_jobs = &jobs;
	traits = data[1];
	dice = 0;
	scene_open(data[0]);
	scene_give_keys(0);
	for (size_t at = 2; at + sizeof(step) <= size && at < STEPS_MAX * sizeof(step); at += sizeof(step)) {
		memcpy(&step, data + at, sizeof(step));
		take_step(&step);
	}
	release_work();
	scene_close(true);
	for (struct peer *peer = peers; peer < peers + QUEUES; peer++)
		host_free(&peer->host);
	return 0;
}
