/* The BIO through which OpenSSL reads and writes the records of a handshake. */
#include "sock/tls_state.h"

#include <pthread.h>
#include <sys/socket.h>

static int bio_write(BIO *bio, const char *bytes, int len)
{
	return nvl_tls_add_to_backlog(BIO_get_data(bio), bytes, (size_t)len) ? len : -1;
}

/* The handshake reads only the bytes that it needs, and leaves the data that follows for the reactor. */
static int bio_read(BIO *bio, char *to, int room)
{
	struct nvl_tls *tls = BIO_get_data(bio);
	ssize_t got = recv(tls->fd, to, (size_t)room, 0);
	bool needs_input = got < 0 && (errno == EAGAIN || errno == EINTR);

	tls->has_begun |= got > 0;
	tls->input_ended = got <= 0 && !needs_input;
	BIO_clear_retry_flags(bio);
	if (needs_input)
		BIO_set_retry_read(bio);
	return (int)got;
}

static long bio_control(NVL_UNUSED BIO *bio, int command, NVL_UNUSED long number, NVL_UNUSED void *pointer)
{
	return command == BIO_CTRL_FLUSH;
}

static BIO_METHOD *bio_method;

static void make_bio_method(void)
{
	bio_method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "nvlane");
	if (!bio_method)
		return;
	BIO_meth_set_write(bio_method, bio_write);
	BIO_meth_set_read(bio_method, bio_read);
	BIO_meth_set_ctrl(bio_method, bio_control);
}

BIO *nvl_tls_new_bio(struct nvl_tls *tls)
{
	static pthread_once_t made = PTHREAD_ONCE_INIT;

	pthread_once(&made, make_bio_method);

	BIO *bio = bio_method ? BIO_new(bio_method) : NULL;

	if (bio) {
		BIO_set_data(bio, tls);
		BIO_set_init(bio, 1);
	}
	return bio;
}
