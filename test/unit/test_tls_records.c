/* Authentic TLS records that no TLS library would send. Peers with real libraries are in test/loopback. */
#include "unit.h"

#include "sock/tls_state.h"

#include <stdlib.h>

#define DATA_MAX 4096

/* A session that reads the records which it has sealed itself. */
struct loop {
	struct nvl_tls *tls;
	uint8_t wire[4 * DATA_MAX], data[DATA_MAX];
	size_t wire_len, data_len;
};

struct content {
	uint8_t type;
	const char *bytes;
	size_t len;
};
#define CONTENT(type, bytes) ((struct content){ (type), (bytes), sizeof(bytes) - 1 })
#define DATA(bytes) CONTENT(NVL_TLS_DATA, bytes)
#define MESSAGE(bytes) CONTENT(NVL_TLS_HANDSHAKE, bytes)
#define ALERT(bytes) CONTENT(NVL_TLS_ALERT, bytes)

static struct loop *new_loop(bool is_client)
{
	struct loop *loop = calloc(1, sizeof(*loop));

	loop->tls = malloc(sizeof(*loop->tls));
	*loop->tls = (struct nvl_tls){ .fd = -1, .hash = NVL_PSK_SHA384, .is_client = is_client };
	CHECK(nvl_tls_open(loop->tls));
	return loop;
}

static void free_loop(struct loop *loop)
{
	loop->tls->is_finished = true;
	nvl_tls_free(loop->tls);
	free(loop);
}

static void add(struct loop *loop, struct content content)
{
	loop->wire_len += nvl_tls_seal(&loop->tls->out, (enum nvl_tls_content)content.type, content.bytes,
				       content.len, loop->wire + loop->wire_len);
}

/* Feeds the wire and reads the data, both in pieces of up to `most` bytes. Returns the error of the last
 * read, or 0 at the end of the stream. */
static int read_all(struct loop *loop, uint32_t most)
{
	int error = EAGAIN;

	for (size_t at = 0, len; at < loop->wire_len && error == EAGAIN; at += len) {
		ssize_t got = 1;

		len = 1 + random_below((uint32_t)NVL_MIN(most, loop->wire_len - at));
		nvl_tls_feed(loop->tls, loop->wire + at, len);
		while (got > 0) {
			uint32_t room = (uint32_t)NVL_MIN(most, DATA_MAX - loop->data_len);

			got = nvl_tls_read(
				loop->tls,
				&(struct iovec){ loop->data + loop->data_len, 1 + random_below(room) }, 1);
			loop->data_len += (size_t)NVL_MAX(got, 0);
		}
		error = got ? errno : 0;
	}
	return error;
}

static bool has_data(const struct loop *loop, const char *text)
{
	return loop->data_len == strlen(text) && !memcmp(loop->data, text, loop->data_len);
}

TEST(messages_may_span_records_and_records_may_span_reads)
{
	for (uint32_t most = 1; most < 300; most++) {
		struct loop *loop = new_loop(true);

		add(loop, DATA("one "));
		add(loop, DATA(""));
		add(loop, MESSAGE("\4\0\0\3a"));
		add(loop, MESSAGE("bc\4\0\0\0\30\0"));
		add(loop, MESSAGE("\0\1\1"));
		CHECK(nvl_tls_keys_update(&loop->tls->out, loop->tls->hash));
		add(loop, CONTENT(0, "padded \27\0\0"));
		add(loop, ALERT("\1\132")); /* user_canceled */
		add(loop, DATA("two"));
		add(loop, ALERT("\1\0"));
		add(loop, DATA("after the end"));
		CHECK(read_all(loop, most) == 0);
		CHECK(has_data(loop, "one padded two") && loop->tls->owes_key_update);
		free_loop(loop);
	}
}

TEST(a_server_refuses_what_tls_forbids)
{
	const struct content faults[] = {
		CONTENT(0, "\0\0"),	   /* only padding */
		CONTENT(20, "\1"),	   /* change_cipher_spec */
		MESSAGE(""),		   /* an empty fragment */
		MESSAGE("\4\0\0\0"),	   /* a ticket */
		MESSAGE("\30\0\0\2\0\0"),  /* a KeyUpdate that is too long */
		MESSAGE("\30\0\0\1\2"),	   /* or has an unknown request */
		MESSAGE("\30\0\0\1\0\30"), /* or does not end its record */
		MESSAGE("\30\0"),	   /* or is interrupted by data */
		ALERT("\2\50"),		   /* a fatal alert */
		ALERT("\1"),		   /* half of an alert */
	};

	for (size_t i = 0; i < NVL_COUNT(faults); i++) {
		struct loop *loop = new_loop(false);

		add(loop, DATA("before"));
		add(loop, faults[i]);
		add(loop, DATA("after"));
		CHECK(read_all(loop, DATA_MAX) == EBADMSG && has_data(loop, "before"));
		free_loop(loop);
	}
}

TEST(no_byte_of_a_record_can_be_changed)
{
	for (size_t at = 0; at < NVL_TLS_OVERHEAD + strlen("data"); at++) {
		struct loop *loop = new_loop(false);

		add(loop, DATA("data"));
		loop->wire[at] ^= 1;
		loop->wire_len += 256; /* for a length that has grown */
		CHECK(read_all(loop, DATA_MAX) == EBADMSG && !loop->data_len);
		free_loop(loop);
	}
}
