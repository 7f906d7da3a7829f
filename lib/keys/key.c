#include "keys/key.h"

#include "util/text.h"

#include <fcntl.h>
#include <isa-l/crc.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define TEXT_MAX 256
#define CRC_SIZE 4
#define BASE64 "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"

static const struct form {
	const char *prefix, *what, *maker;
	char last_hash;
	uint8_t longest;
} forms[] = {
	[NVL_KEY_DHCHAP] = { "DHHC-1:", "DH-HMAC-CHAP", "nvme gen-dhchap-key", '3', 64 },
	[NVL_KEY_TLS] = { "NVMeTLSkey-1:", "TLS", "nvme gen-tls-key", '2', 48 },
};

/* The buffers that hold secret bytes while a key file is read. They are wiped afterwards. */
struct reading {
	char text[TEXT_MAX + 1];
	uint8_t decoded[TEXT_MAX];
};

struct nvl_key *nvl_key_new(const char *name, const char *path)
{
	struct nvl_key *key = calloc(1, sizeof(*key) + strlen(path) + 1);

	if (!key)
		return NULL;
	key->references = 1;
	NVL_TEXT_COPY(key->name, name);
	memcpy(key->path, path, strlen(path) + 1);
	return key;
}

static int read_private(int fd, const char *path, char *text, struct nvl_error *err)
{
	struct stat info;

	if (fstat(fd, &info))
		return nvl_fail(err, errno, "cannot examine path '%s': %m", path);
	if (!S_ISREG(info.st_mode))
		return nvl_fail(err, EINVAL, "path '%s' is not a regular file", path);
	if (info.st_mode & (S_IRWXG | S_IRWXO))
		return nvl_fail(err, EPERM,
				"path '%s' has mode %04o, which opens it to others; run chmod 600 on it",
				path, info.st_mode & ALLPERMS);
	if (info.st_uid != geteuid() && info.st_uid != 0)
		return nvl_fail(err, EPERM,
				"path '%s' belongs to user %u, who can read it; chown it to user %u", path,
				info.st_uid, geteuid());

	ssize_t len = read(fd, text, TEXT_MAX);

	if (len < 0)
		return nvl_fail(err, errno, "cannot read path '%s': %m", path);
	if (len == TEXT_MAX || strlen(text) != (size_t)len)
		return nvl_fail(err, EINVAL, "path '%s' holds more than the one line of a key", path);
	return 0;
}

/* Parses the text after a key's prefix. Returns NULL, or what is wrong with the text. */
static const char *parse(const struct form *form, const char *text, uint8_t *decoded,
			 struct nvl_secret *secret)
{
	if (text[0] != '0' || text[1] < '0' || text[1] > form->last_hash || text[2] != ':')
		return "its hash is unknown";

	const char *digits = text + 3;
	size_t count = strspn(digits, BASE64), padding = strspn(digits + count, "=");
	const char *end = digits + count + padding;

	if (*end != ':' || end[1 + strspn(end + 1, " \t\r\n")] || padding > 2 || (count + padding) % 4)
		return "it does not end with base64 and a colon";

	int len = EVP_DecodeBlock(decoded, (const uint8_t *)digits, (int)(count + padding)) - (int)padding -
		  CRC_SIZE;
	int hash = text[1] - '0';
	uint32_t crc;

	if (len < 32 || len % 16 || len > form->longest)
		return "no key has its length";
	if (form == &forms[NVL_KEY_TLS] && hash && len != 16 + 16 * hash)
		return "its length is not that of its hash";
	memcpy(&crc, decoded + len, sizeof(crc));
	if (crc != crc32_gzip_refl(0, decoded, (uint64_t)len))
		return "its CRC does not match";
	secret->hash = (uint8_t)hash;
	secret->len = (uint8_t)len;
	memcpy(secret->bytes, decoded, secret->len);
	return NULL;
}

static int take_text(struct nvl_key *key, struct reading *reading, struct nvl_error *err)
{
	for (enum nvl_key_kind kind = NVL_KEY_DHCHAP; kind <= NVL_KEY_TLS; kind++) {
		const struct form *form = &forms[kind];

		if (strncmp(reading->text, form->prefix, strlen(form->prefix)) != 0)
			continue;

		const char *fault =
			parse(form, reading->text + strlen(form->prefix), reading->decoded, &key->secret);

		if (fault)
			return nvl_fail(err, EINVAL, "path '%s' holds a damaged %s key: %s; %s makes one",
					key->path, form->what, fault, form->maker);
		nvl_store(key->kind, kind);
		return 0;
	}
	return nvl_fail(err, EINVAL, "path '%s' holds no key; %s and %s make one", key->path,
			forms[NVL_KEY_DHCHAP].maker, forms[NVL_KEY_TLS].maker);
}

static bool is_a_key(const char *text)
{
	return strstr(text, forms[NVL_KEY_DHCHAP].prefix) || strstr(text, forms[NVL_KEY_TLS].prefix);
}

int nvl_key_check_not_secret(const char *parameter, const char *text, struct nvl_error *err)
{
	if (is_a_key(text))
		return nvl_fail(err, EINVAL,
				"%s was given a key itself; keep the key in a file, and name that",
				parameter);
	return 0;
}

int nvl_key_read(struct nvl_key *key, struct nvl_error *err)
{
	struct reading reading = { 0 };
	int fd = open(key->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);

	nvl_assert_may_block();
	if (fd < 0)
		return nvl_fail(err, errno, "cannot open path '%s': %m", key->path);

	int rc = read_private(fd, key->path, reading.text, err);

	close(fd);
	if (!rc)
		rc = take_text(key, &reading, err);
	nvl_wipe(&reading, sizeof(reading));
	return rc;
}

int nvl_key_check_kind(const struct nvl_key *key, const char *parameter, enum nvl_key_kind kind,
		       struct nvl_error *err)
{
	enum nvl_key_kind its = nvl_load(key->kind);

	if (its != NVL_KEY_UNREAD && its != kind)
		return nvl_fail(err, EINVAL, "%s '%s' is a %s key, not a %s key; %s makes one", parameter,
				key->name, forms[its].what, forms[kind].what, forms[kind].maker);
	return 0;
}

int nvl_key_open(const char *parameter, const char *path, enum nvl_key_kind kind, struct nvl_key **out,
		 struct nvl_error *err)
{
	if (nvl_key_check_not_secret(parameter, path, err))
		return -EINVAL;

	struct nvl_key *key = nvl_key_new(path, path);

	if (!key)
		return nvl_fail_no_memory(err);

	int rc = nvl_key_read(key, err);

	if (rc)
		nvl_error_prefix(err, "%s: ", parameter);
	else
		rc = nvl_key_check_kind(key, parameter, kind, err);
	if (rc)
		nvl_key_drop(key);
	else
		*out = key;
	return rc;
}

struct nvl_key *nvl_key_hold(struct nvl_key *key)
{
	if (key)
		nvl_atomic_add(key->references, 1);
	return key;
}

void nvl_key_drop(struct nvl_key *key)
{
	if (!key || nvl_atomic_add(key->references, -1))
		return;
	nvl_wipe(&key->secret, sizeof(key->secret));
	free(key);
}

const struct nvl_secret *nvl_key_secret(const struct nvl_key *key, enum nvl_key_kind kind)
{
	return key && nvl_load(key->kind) == kind ? &key->secret : NULL;
}
