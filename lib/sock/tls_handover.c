/* A server's TLS session in the handover record. Between turns no decrypted input is left in a session. */
#include "sock/handover.h"

#include "sock/tls_state.h"
#include "util/text.h"

#include <stdlib.h>

#define TLS_AES_128_GCM_SHA256 0x1301U
#define TLS_AES_256_GCM_SHA384 0x1302U

static void save_keys(const struct nvl_tls *tls, const struct nvl_tls_keys *keys, struct nvl_writer *writer)
{
	nvl_save_bytes(writer, "secret", keys->secret, nvl_psk_hash_size(tls->hash));
	nvl_save_uint(writer, "sequence", keys->sequence);
}

void nvl_tls_save(const struct nvl_tls *tls, struct nvl_writer *writer)
{
	nvl_assert(tls->is_open && !tls->is_client && !tls->input_len && !tls->unread.iov_len);
	nvl_save_uint(writer, "cipher_suite",
		      tls->hash == NVL_PSK_SHA384 ? TLS_AES_256_GCM_SHA384 : TLS_AES_128_GCM_SHA256);
	nvl_save_text(writer, "hostnqn", tls->peer.hostnqn);
	nvl_save_text(writer, "subnqn", tls->peer.subnqn);
	nvl_save_bytes(writer, "psk", tls->peer_key.bytes, tls->peer_key.len);
	nvl_save_uint(writer, "psk_hash", tls->peer_key.hash);

	nvl_save_object(writer, "in");
	save_keys(tls, &tls->in, writer);
	nvl_save_bytes(writer, "record", tls->record, tls->record_len);
	nvl_save_bytes(writer, "message", tls->message, tls->message_len);
	nvl_save_end(writer);

	nvl_save_object(writer, "out");
	save_keys(tls, &tls->out, writer);
	if (tls->backlog)
		nvl_save_bytes(writer, "unsent", tls->backlog + tls->backlog_start,
			       nvl_tls_backlog_size(tls));
	nvl_save_uint(writer, "max_fragment_length", tls->fragment_max);
	nvl_save_bool(writer, "by_kernel", tls->kernel_sends);
	nvl_save_bool(writer, "owes_key_update", tls->owes_key_update);
	nvl_save_bool(writer, "closed", tls->is_finished);
	nvl_save_end(writer);
}

static size_t copy_bytes(struct nvl_reader saved, const char *name, uint8_t *to, size_t room)
{
	size_t len;
	const void *bytes = nvl_saved_bytes(saved, name, room, &len);

	memcpy(to, bytes, len);
	return len;
}

static void restore_peer(struct nvl_tls *tls, struct nvl_reader saved)
{
	uint64_t suite = nvl_saved_uint(saved, "cipher_suite", TLS_AES_256_GCM_SHA384);

	if (suite < TLS_AES_128_GCM_SHA256)
		nvl_saved_reject(saved);
	tls->peer.hash = tls->hash = suite == TLS_AES_256_GCM_SHA384 ? NVL_PSK_SHA384 : NVL_PSK_SHA256;
	NVL_TEXT_COPY(tls->peer.hostnqn, nvl_saved_text(saved, "hostnqn", sizeof(tls->peer.hostnqn)));
	NVL_TEXT_COPY(tls->peer.subnqn, nvl_saved_text(saved, "subnqn", sizeof(tls->peer.subnqn)));
	tls->peer_key.len =
		(uint8_t)copy_bytes(saved, "psk", tls->peer_key.bytes, sizeof(tls->peer_key.bytes));
	tls->peer_key.hash = (uint8_t)nvl_saved_uint(saved, "psk_hash", NVL_PSK_SHA384);
}

/* A missing sequence number must not read as 0, because that would use a nonce twice. */
static void restore_keys(const struct nvl_tls *tls, struct nvl_tls_keys *keys, struct nvl_reader saved)
{
	bool has_secret = nvl_saved_copy(saved, "secret", keys->secret, nvl_psk_hash_size(tls->hash));

	if (!has_secret || !nvl_saved_has(saved, "sequence"))
		nvl_saved_reject(saved);
	keys->sequence = nvl_saved_uint(saved, "sequence", UINT64_MAX);
}

/* Returns false if there is no memory. */
static bool restore_pieces(struct nvl_tls *tls, struct nvl_reader in, struct nvl_reader out)
{
	size_t unsent_len;
	const void *unsent = nvl_saved_bytes(out, "unsent", NVL_TLS_BACKLOG_MAX, &unsent_len);

	tls->record_len = copy_bytes(in, "record", tls->record, NVL_TLS_RECORD_MAX - 1);
	tls->message_len = (uint8_t)copy_bytes(in, "message", tls->message, NVL_TLS_KEY_UPDATE_SIZE - 1);
	tls->fragment_max = (uint32_t)nvl_saved_uint(out, "max_fragment_length", NVL_TLS_FRAGMENT_MAX);
	if (tls->fragment_max < NVL_TLS_FRAGMENT_MIN)
		nvl_saved_reject(out);
	tls->kernel_sends = nvl_saved_bool(out, "by_kernel");
	tls->owes_key_update = nvl_saved_bool(out, "owes_key_update");
	tls->is_finished = nvl_saved_bool(out, "closed");
	return !unsent_len || nvl_tls_add_to_backlog(tls, unsent, unsent_len);
}

struct nvl_tls *nvl_tls_restore(int fd, struct nvl_reader saved)
{
	struct nvl_reader in = nvl_saved(saved, "in"), out = nvl_saved(saved, "out");
	struct nvl_tls *tls = calloc(1, sizeof(*tls));

	if (!tls)
		return NULL;
	tls->fd = fd;
	restore_peer(tls, saved);
	restore_keys(tls, &tls->in, in);
	restore_keys(tls, &tls->out, out);
	if (nvl_tls_open(tls) && restore_pieces(tls, in, out) && !*saved.is_damaged)
		return tls;
	tls->is_finished = true; /* nothing may be sent with keys that are in doubt */
	nvl_tls_free(tls);
	return NULL;
}
