/* Saving and restoring a queue pair's authentication, between any two messages. No worker has it then. The
 * keys are not carried, since each step looks them up. */
#include "nvmf/carry.h"

#include <stdlib.h>

/* The highest HashID and DHgID. */
#define HASH_MAX 3U
#define GROUP_MAX 5U

static void save_progress(const struct nvl_auth_progress *progress, struct nvl_writer *writer)
{
	nvl_save_text(writer, "state", nvl_auth_state_names[progress->state]);
	nvl_save_nonzero(writer, "hashid", progress->hash);
	nvl_save_nonzero(writer, "dhgid", progress->group);
}

static struct nvl_auth_progress read_progress(struct nvl_reader saved)
{
	return (struct nvl_auth_progress){ (uint8_t)nvl_saved_choice(saved, "state", nvl_auth_state_names),
					   (uint8_t)nvl_saved_uint(saved, "hashid", HASH_MAX),
					   (uint8_t)nvl_saved_uint(saved, "dhgid", GROUP_MAX) };
}

/* The host's response to the challenge has not been checked yet. */
static bool has_open_challenge(uint8_t state)
{
	return state == NVL_AUTH_AT_REPLY || state == NVL_AUTH_AT_SUCCESS1;
}

void nvl_auth_save(const struct nvl_auth *auth, struct nvl_writer *writer)
{
	const struct nvl_dhchap *exchange = &auth->exchange;
	uint8_t state = auth->progress.state;

	nvl_save_object(writer, "authentication");
	save_progress(&auth->progress, writer);
	nvl_save_nonzero(writer, "kato", auth->kato);
	nvl_save_nonzero(writer, "t_id", exchange->transaction);
	nvl_save_nonzero(writer, "timed_out", auth->has_timed_out);
	if (auth->countdown.step_ends) {
		nvl_save_object(writer, "before");
		save_progress(&auth->before, writer);
		nvl_save_end(writer);
	}
	if (state == NVL_AUTH_AT_CHALLENGE || state == NVL_AUTH_AT_SUCCESS1)
		nvl_save_bytes(writer, "message", &exchange->message, exchange->len);
	if (has_open_challenge(state)) {
		nvl_save_uint(writer, "seqnum", exchange->sequence);
		nvl_save_bytes(writer, "challenge", exchange->challenge, sizeof(exchange->challenge));
		nvl_save_bytes(writer, "exponent", exchange->exponent, sizeof(exchange->exponent));
	}
	nvl_save_end(writer);
}

/* Without a hash or a challenge, a wrong response could pass. */
static void restore_challenge(struct nvl_auth *auth, struct nvl_reader saved)
{
	struct nvl_dhchap *exchange = &auth->exchange;
	bool has_challenge =
		nvl_saved_copy(saved, "challenge", exchange->challenge, sizeof(exchange->challenge));
	bool has_exponent = nvl_saved_copy(saved, "exponent", exchange->exponent, sizeof(exchange->exponent));

	exchange->hash = auth->progress.hash;
	exchange->group = auth->progress.group;
	NVL_RESTORE(exchange->sequence, saved, "seqnum");
	if (!exchange->hash || !has_challenge || !has_exponent)
		nvl_saved_reject(saved);
}

struct nvl_auth *nvl_auth_restore(struct nvl_reader saved)
{
	struct nvl_auth *auth = calloc(1, sizeof(*auth));
	size_t len;
	const void *message = nvl_saved_bytes(saved, "message", sizeof(struct nvl_auth_message), &len);

	if (!auth)
		return NULL;
	auth->progress = read_progress(saved);
	if (nvl_saved_has(saved, "before"))
		auth->before = read_progress(nvl_saved(saved, "before"));
	NVL_RESTORE(auth->kato, saved, "kato");
	NVL_RESTORE(auth->exchange.transaction, saved, "t_id");
	auth->has_timed_out = nvl_saved_bool(saved, "timed_out");
	nvl_dhchap_take(&auth->exchange, message, (uint32_t)len);
	if (has_open_challenge(auth->progress.state))
		restore_challenge(auth, saved);
	return auth;
}
