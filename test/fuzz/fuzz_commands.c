/* Commands on six queues, in sound PDUs, against the real controllers. The input is a row of steps. */
#include "host.h"
#include "scene.h"

#include "util/text.h"

#define QUEUES (ROLE_DISCOVERY + 1) /* one for each role */
#define DATA_MAX (132 * KIB)	    /* a little more than any scene takes */
#define CAPSULE_DATA_MAX (9 * KIB)
/* Longer than a Connect waits for its queue ID. */
/* A jump of the clock may end a controller's lease, and its writes are then held for 20 s. */
#define PATIENCE (21 * SEC)

enum action {
	SUBMIT,
	SUBMIT_WITH_NEXT, /* the target does not run before the next step */
	HANG_UP,
	WAIT,
	LIMIT_READING,
	MOVE,
	DISTURB,
	ACTIONS
};

enum delivery { BY_TRANSPORT, IN_CAPSULE, DELIVERIES };

/* seeds.py writes these three too. */
struct preamble {
	uint8_t scene, style, stop_target, unused;
};

/* In place of a Connect's 1,024 bytes, which a fuzzer would take long to get right. */
struct connect_recipe {
	uint8_t subsystem, host, hostid;
	uint8_t queue; /* whose controller it names, if `cntlid` is 0 */
	uint16_t cntlid;
	uint16_t patch_at, patch_len;
	uint8_t patch[22];
};

struct step {
	uint8_t action, queue;
	uint8_t opcode, flags; /* or the two arguments of another action */
	uint32_t nsid, length;
	uint32_t dwords[6];
	uint8_t delivery, sgl_type_flip;
	uint16_t sgl_offset;
	union {
		uint8_t pattern[32];
		struct connect_recipe connect;
	};
};
NVL_WIRE_SIZE(struct step, 72);

static struct host hosts[QUEUES];
static struct preamble preamble;

static void exchange(void)
{
	for (bool any = true; any;) {
		any = false;
		machine_settle();
		for (struct host *host = hosts; host < hosts + QUEUES; host++)
			any |= host->wire && host_receive(host);
	}
}

/* A queue is opened when it is first used, and again after it has ended. */
static void reopen(enum host_role role)
{
	struct host *host = &hosts[role];

	if (host_is_open(host))
		return;
	if (host->wire)
		host->wire->hung_up = true;
	host_open(host, role, preamble.style, hosts[ROLE_ADMIN].cntlid);
}

static void repeat(uint8_t *to, size_t len, const uint8_t *pattern, size_t pattern_len)
{
	size_t done = NVL_MIN(len, pattern_len);

	memcpy(to, pattern, done);
	for (; done < len; done *= 2)
		memcpy(to + done, to, NVL_MIN(done, len - done));
}

static void cook_connect(uint8_t *to, const struct connect_recipe *recipe)
{
	static const char *const subsystems[] = { SCENE_NQN, NVL_DISCOVERY_NQN, SCENE_CLOSED_NQN, "" };
	static const char *const hostnqns[] = { SCENE_HOST, SCENE_OTHER_HOST, "" };
	struct nvl_connect_data data = { .hostid = { recipe->hostid },
					 .cntlid = recipe->cntlid ?: hosts[recipe->queue % QUEUES].cntlid };
	size_t patch_at = recipe->patch_at % sizeof(data);

	NVL_TEXT_COPY(data.subnqn, subsystems[recipe->subsystem % NVL_COUNT(subsystems)]);
	NVL_TEXT_COPY(data.hostnqn, hostnqns[recipe->host % NVL_COUNT(hostnqns)]);
	memcpy(to, &data, sizeof(data));
	repeat(to + patch_at, NVL_MIN(recipe->patch_len, sizeof(data) - patch_at), recipe->patch,
	       sizeof(recipe->patch));
}

static void submit(struct host *host, const struct step *step)
{
	static uint8_t data[UINT8_MAX + DATA_MAX];
	bool in_capsule = step->delivery % DELIVERIES == IN_CAPSULE;
	uint32_t offset = in_capsule ? (uint8_t)step->sgl_offset : 0;
	uint32_t len = NVL_MIN(step->length, in_capsule ? CAPSULE_DATA_MAX : DATA_MAX);
	struct nvl_sqe sqe = {
		.opcode = step->opcode,
		.flags = step->flags,
		.nsid = step->nsid,
		.sgl = { .address = step->sgl_offset,
			 .length = step->length,
			 .type = (in_capsule ? NVL_SGL_IN_CAPSULE : NVL_SGL_TRANSPORT) ^
				 step->sgl_type_flip },
	};

	memcpy((uint8_t *)&sqe + offsetof(struct nvl_sqe, cdw10), step->dwords, sizeof(step->dwords));
	memset(data, 0, offset);
	repeat(data + offset, len, step->pattern, sizeof(step->pattern));
	if (sqe.opcode == NVL_OPC_FABRICS && sqe.fctype == NVL_FC_CONNECT)
		cook_connect(data + offset, &step->connect);
	host_submit(host, &sqe, data, offset + len, in_capsule);
}

static void act_on_queue(enum action action, enum host_role role, const struct step *step)
{
	struct host *host = &hosts[role];

	if ((role == ROLE_IO_1 || role == ROLE_IO_2) && !host_is_open(host))
		reopen(ROLE_ADMIN);
	reopen(role);
	if (!host->wire)
		return;
	if (action == HANG_UP)
		host->wire->hung_up = true;
	else if (action == LIMIT_READING)
		host->wire->room = step->flags & 1 ? WIRE_UNLIMITED : step->length;
	else if (action == MOVE)
		host->wire->cpu = step->opcode % REACTORS;
	else
		submit(host, step);
}

static void take_step(const struct step *step)
{
	enum action action = step->action % ACTIONS;

	if (action == WAIT)
		machine_wait(USEC << step->opcode % 28);
	else if (action == DISTURB)
		scene_disturb(step->opcode, step->flags);
	else
		act_on_queue(action, step->queue % QUEUES, step);
	if (action != SUBMIT_WITH_NEXT)
		exchange();
}

/* The first half of a fused pair waits for whichever command comes next. */
static bool may_wait(const struct host *host, const struct nvl_sqe *sqe)
{
	return sqe->opcode == NVL_OPC_ASYNC_EVENT ||
	       ((sqe->flags & NVL_SQE_FUSED) == NVL_SQE_FIRST && sqe->cid + 1U == host->command_count);
}

static const struct host_command *unanswered(void)
{
	for (const struct host *host = hosts; host < hosts + QUEUES; host++)
		for (unsigned cid = 0; host_is_open(host) && cid < host->command_count; cid++)
			if (host->commands[cid].outstanding && !may_wait(host, &host->commands[cid].sqe))
				return &host->commands[cid];
	return NULL;
}

/* Each round ends at least one command that waited for another. */
static void await_answers(void)
{
	const struct host_command *command;

	for (struct host *host = hosts; host < hosts + QUEUES; host++)
		if (host->wire)
			host->wire->room = WIRE_UNLIMITED;
	exchange();
	for (unsigned round = 0; (command = unanswered()); round++) {
		REQUIRE(round < HOST_COMMANDS_MAX, "command %u, opcode %#x, is never answered",
			command->sqe.cid, command->sqe.opcode);
		scene_drain_disks();
		machine_wait(round ? 2 * MSEC : PATIENCE);
		exchange();
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct step step;

	if (size < sizeof(preamble) + sizeof(step))
		return 0;
	memcpy(&preamble, data, sizeof(preamble));
	scene_open(preamble.scene);
	for (size_t at = sizeof(preamble); at + sizeof(step) <= size; at += sizeof(step)) {
		memcpy(&step, data + at, sizeof(step));
		take_step(&step);
	}
	if (!(preamble.stop_target & 1))
		await_answers();
	scene_close(!(preamble.stop_target & 1));
	for (struct host *host = hosts; host < hosts + QUEUES; host++) {
		if (host->wire)
			host_receive(host);
		host_free(host);
	}
	return 0;
}

static size_t count_steps(size_t size)
{
	return (size - NVL_MIN(size, sizeof(struct preamble))) / sizeof(struct step);
}

static size_t step_at(size_t index)
{
	return sizeof(struct preamble) + index * sizeof(struct step);
}

/* libFuzzer's own changes would mostly shift every later step out of place. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed)
{
	size_t count = count_steps(size), choice = pick(&seed, 16);

	if (!count)
		return LLVMFuzzerMutate(data, size, room);

	uint8_t *step = data + step_at(pick(&seed, count)), *end = data + step_at(count);

	if (choice == 0) {
		data[pick(&seed, sizeof(struct preamble))] = (uint8_t)pick(&seed, 256);
	} else if (choice == 1 && count > 1) {
		memmove(step, step + sizeof(struct step), (size_t)(end - step) - sizeof(struct step));
		count--;
	} else if (choice <= 3 && step_at(count + 1) <= room) {
		memmove(step + sizeof(struct step), step, (size_t)(end - step));
		memmove(step, data + step_at(pick(&seed, ++count)), sizeof(struct step));
	} else if (choice <= 6) {
		step[pick(&seed, 2)] = (uint8_t)pick(&seed, 256); /* its action or its queue */
	} else {
		uint8_t *dword = step + pick(&seed, sizeof(struct step) / 4) * 4;
		size_t len = choice <= 12 ? 4 : (size_t)(step + sizeof(struct step) - dword);

		LLVMFuzzerMutate(dword, len, len);
	}
	return step_at(count);
}

/* The first steps of one, and the last of the other. */
size_t LLVMFuzzerCustomCrossOver(const uint8_t *one, size_t one_size, const uint8_t *other, size_t other_size,
				 uint8_t *out, size_t room, unsigned seed)
{
	if (!count_steps(one_size) || !count_steps(other_size))
		return 0;

	size_t kept = 1 + pick(&seed, count_steps(one_size)), head = NVL_MIN(step_at(kept), room);
	size_t from = step_at(pick(&seed, count_steps(other_size)));
	size_t tail = NVL_MIN(other_size - from, room - head);

	memcpy(mempcpy(out, one, head), other + from, tail);
	return head + tail;
}
