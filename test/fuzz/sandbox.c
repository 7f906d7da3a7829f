/* The ways by which an input could reach something real. Each is replaced, or ends the run. */
#include "fuzz.h"

#include "env/memory.h"
#include "env/pci.h"
#include "sock/group.h"
#include "target/arrays.h"
#include "util/file.h"

#if NVL_WITH_RDMA
#include "rdma/domain.h"
#endif

#include <dlfcn.h>
#include <fcntl.h>
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define RAM_DISK_MAX ((size_t)1 * MIB)
#define FILE_SIZE ((uint64_t)16 * MIB)

/* A file disk, which holds its file's lock while it is open. */
struct file_disk {
	struct nvl_bdev base;
	struct nvl_list link;
};

struct nvl_list *held_jobs;
bool late_files_exist;
static struct nvl_list open_files = { &open_files, &open_files };
static char scratch[PATH_MAX];

static void remove_scratch(void)
{
	rmdir(scratch);
}

const char *scratch_directory(void)
{
	char pattern[PATH_MAX];

	if (scratch[0])
		return scratch;
	snprintf(pattern, sizeof(pattern), "%s/nvlane-fuzz-XXXXXX", getenv("TMPDIR") ?: "/tmp");
	REQUIRE(mkdtemp(pattern) && realpath(pattern, scratch), "cannot create %s: %m", pattern);
	atexit(remove_scratch);
	return scratch;
}

/* The target creates files with one mode only. */
REPLACE(open);
int fake_open(const char *path, int flags, ...)
{
	REQUIRE(scratch[0] && !strncmp(path, scratch, strlen(scratch)) && !strstr(path, ".."),
		"the target opens %s", path);
	return openat(AT_FDCWD, path, flags, 0600);
}

/* The folder's name is too long to be created, so no array gets a side file. */
REPLACE(nvl_record_folders_init);
void fake_nvl_record_folders_init(struct nvl_record_folders *folders, NVL_UNUSED const char *state_file)
{
	folders->count = 1;
	snprintf(*folders->at, sizeof(*folders->at), "%.3000s/%0300d", scratch_directory(), 0);
}

static bool is_still_to_come(const char *path)
{
	return strstr(path, "late") && !late_files_exist;
}

REPLACE(nvl_key_read);
int fake_nvl_key_read(struct nvl_key *key, struct nvl_error *err)
{
	if (strchr(key->path, '!') || !strcmp(key->path, "/dev/null") || is_still_to_come(key->path))
		return nvl_fail(err, ENOENT, "cannot open path '%s': %m", key->path);
	key->secret = FAKE_SECRET;
	key->kind = strstr(key->path, "tls") ? NVL_KEY_TLS : NVL_KEY_DHCHAP;
	return 0;
}

/* A buffer of the file's own size is quick to get, and lets ASan see a read past its end. */
REPLACE(nvl_file_read_all);
KEEP_REAL(nvl_file_read_all);
int fake_nvl_file_read_all(const char *path, size_t limit, char **text, size_t *len, struct nvl_error *err)
{
	struct stat about;

	return real_nvl_file_read_all(path, stat(path, &about) ? 0 : NVL_MIN(limit, (size_t)about.st_size),
				      text, len, err);
}

/* Scratch files need not be durable. */
REPLACE(fsync);
int fake_fsync(NVL_UNUSED int fd)
{
	return 0;
}

REPLACE(fdatasync);
int fake_fdatasync(NVL_UNUSED int fd)
{
	return 0;
}

REPLACE(fallocate);
int fake_fallocate(NVL_UNUSED int fd, NVL_UNUSED int mode, NVL_UNUSED off_t offset, NVL_UNUSED off_t len)
{
	errno = EOPNOTSUPP;
	return -1;
}

static int measure_file(struct nvl_bdev *bdev, uint64_t *blocks, NVL_UNUSED struct nvl_error *err)
{
	*blocks = FILE_SIZE / bdev->block_size;
	return 0;
}

static bool is_locked(const struct nvl_bdev_opts *opts)
{
	nvl_list_for_each(disk, &open_files, struct file_disk, link) {
		const struct nvl_bdev_opts *other = &disk->base.opts;

		if (!strcmp(other->filename, opts->filename) && !other->readonly && !opts->readonly &&
		    !(other->shared && opts->shared))
			return true;
	}
	return false;
}

/* Every file whose name ends in .img exists, and no other. Its identity is its name. */
static int open_file(struct nvl_bdev *bdev, struct nvl_error *err)
{
	const char *path = bdev->opts.filename;

	if (strcmp(strrchr(path, '.') ?: "", ".img") != 0 || is_still_to_come(path))
		return nvl_fail(err, ENOENT, "cannot open filename '%s': %m", path);
	if (is_locked(&bdev->opts))
		return nvl_fail(err, EBUSY, "filename '%s' is in use", path);
	if (nvl_bdev_check_identity(&bdev->opts, path, path, err))
		return -ESTALE;
	nvl_list_append(&open_files, &nvl_container_of(bdev, struct file_disk, base)->link);
	if (!bdev->block_size)
		bdev->block_size = bdev->opts.block_size = 512;
	if (nvl_uuid_is_null(&bdev->uuid))
		nvl_uuid_derive(&bdev->uuid, "%s", bdev->opts.filename);
	bdev->opts.uuid = bdev->uuid;
	bdev->read_only = bdev->opts.readonly;
	return measure_file(bdev, &bdev->blocks, err);
}

static int close_file(struct nvl_bdev *bdev)
{
	nvl_list_remove(&nvl_container_of(bdev, struct file_disk, base)->link);
	return 0;
}

/* A file reads as zeros, whatever has been written to it. */
static void submit_to_file(struct nvl_bdev_io *io)
{
	if (io->op == NVL_BDEV_READ)
		memset(io->data, 0, io->len);
	nvl_bdev_complete(io, NVL_SC_SUCCESS);
}

#define FILE_DRIVER(kind)                                                                                    \
	{                                                                                                    \
		.name = #kind, .product = #kind, .params = nvl_##kind##_params,                              \
		.size = sizeof(struct file_disk), .channel_size = sizeof(struct nvl_bdev_channel),           \
		.open = open_file, .close = close_file, .rescan = measure_file, .submit = submit_to_file     \
	}

REPLACE(nvl_aio_driver);
const struct nvl_bdev_driver fake_nvl_aio_driver = FILE_DRIVER(aio);

REPLACE(nvl_uring_driver);
const struct nvl_bdev_driver fake_nvl_uring_driver = FILE_DRIVER(uring);

REPLACE(nvl_pci_open_nvme);
int fake_nvl_pci_open_nvme(NVL_UNUSED struct nvl_pci_device *device, const char *address,
			   struct nvl_error *err)
{
	return nvl_fail(err, ENODEV, "there is no PCI device %s", address);
}

#if NVL_WITH_RDMA
/* Both the transport and the initiator ask this before they touch a device. */
REPLACE(nvl_rdma_check_devices);
int fake_nvl_rdma_check_devices(struct nvl_error *err)
{
	return nvl_fail(err, ENODEV, "there is no RDMA device");
}
#endif

/* So no Ceph cluster is ever reached. */
REPLACE(dlopen);
void *fake_dlopen(NVL_UNUSED const char *name, NVL_UNUSED int flags)
{
	return NULL;
}

/* A cluster can be registered all the same, so one that a lenient start has kept loads in a strict one. */
REPLACE(nvl_rbd_cluster_connect);
int fake_nvl_rbd_cluster_connect(NVL_UNUSED struct nvl_rbd_cluster *cluster, NVL_UNUSED struct nvl_error *err)
{
	return 0;
}

static int save_nowhere(NVL_UNUSED struct nvl_reservation_store *store, const struct nvl_reservation *state,
			struct nvl_error *err)
{
	return state->generation % 8 == 7 ? nvl_fail(err, ENOSPC, "the ptpl_file's disk is full") : 0;
}

static void close_store(struct nvl_reservation_store *store)
{
	free(store);
}

/* Every namespace's ptpl_file is empty, and keeps nothing. ptpl_file.c calls the real function. */
REPLACE(nvl_reservation_file_open);
int fake_nvl_reservation_file_open(NVL_UNUSED const char *path, NVL_UNUSED const struct nvl_uuid *disk,
				   struct nvl_reservation_store **out, NVL_UNUSED struct nvl_error *err)
{
	*out = malloc(sizeof(**out));
	**out = (struct nvl_reservation_store){ .workers.run = nvl_reservation_save_job,
						.save = save_nowhere,
						.close = close_store };
	return 0;
}

REPLACE(nvl_workers_submit);
bool fake_nvl_workers_submit(struct nvl_workers *workers, struct nvl_list *job)
{
	if (held_jobs) {
		nvl_list_append(held_jobs, job);
		return true;
	}
	workers->run(job);
	return true;
}

REPLACE(nvl_dma_alloc);
void *fake_nvl_dma_alloc(size_t size, NVL_UNUSED int node)
{
	return aligned_alloc(NVL_NVME_PAGE, NVL_ROUND_UP(size, NVL_NVME_PAGE));
}

REPLACE(nvl_dma_free);
void fake_nvl_dma_free(void *memory, NVL_UNUSED size_t size)
{
	free(memory);
}

REPLACE(nvl_bulk_alloc);
int fake_nvl_bulk_alloc(struct nvl_bulk *bulk, size_t size, NVL_UNUSED int node, struct nvl_error *err)
{
	if (size > RAM_DISK_MAX)
		return nvl_fail(err, ENOMEM, "%zu bytes are more than this machine has", size);
	bulk->memory = memset(aligned_alloc(NVL_CACHE_LINE, size), 0, size);
	return 0;
}

REPLACE(nvl_bulk_free);
void fake_nvl_bulk_free(struct nvl_bulk *bulk)
{
	free(bulk->memory);
}

REPLACE(nvl_reactors_share_memory);
void fake_nvl_reactors_share_memory(NVL_UNUSED struct nvl_reactors *reactors)
{
}

static int refuse_uring(NVL_UNUSED struct nvl_sock_group *group)
{
	return -ENOSYS;
}

REPLACE(nvl_sock_layer_init);
KEEP_REAL(nvl_sock_layer_init);
void fake_nvl_sock_layer_init(struct nvl_sock_layer *layer, struct nvl_reactors *reactors,
			      const struct nvl_sock_config *config, const cpu_set_t *usable)
{
	static const struct nvl_sock_impl no_uring = { .group_size = sizeof(struct nvl_sock_group),
						       .create = refuse_uring };

	real_nvl_sock_layer_init(layer, reactors, config, usable);
	layer->impl[NVL_SOCK_URING] = &no_uring;
}

/* So no remote controller is ever reached. */
REPLACE(socket);
int fake_socket(NVL_UNUSED int family, NVL_UNUSED int type, NVL_UNUSED int protocol)
{
	errno = EPERM;
	return -1;
}

/* A name would go to a name server, and a zone to this machine's interfaces. */
REPLACE(getaddrinfo);
KEEP_REAL(getaddrinfo);
int fake_getaddrinfo(const char *host, const char *service, const struct addrinfo *hints,
		     struct addrinfo **found)
{
	struct addrinfo numeric = *hints;

	numeric.ai_flags |= AI_NUMERICHOST;
	return strchr(host, '%') ? EAI_NONAME : real_getaddrinfo(host, service, &numeric, found);
}

REPLACE(kill);
int fake_kill(pid_t pid, NVL_UNUSED int number)
{
	REQUIRE(pid == getpid(), "the target signals process %d", pid);
	return 0;
}

REPLACE(nvl_env_start_thread);
int fake_nvl_env_start_thread(NVL_UNUSED pthread_t *thread, const char *name, NVL_UNUSED void *(*run)(void *),
			      NVL_UNUSED void *arg)
{
	if (!strcmp(name, "nvl-retry")) /* a fuzzer that wants retries calls nvl_retry_due */
		return -EAGAIN;
	if (!strcmp(name, "nvl-discover")) /* so no discovery service is ever asked */
		return -EAGAIN;
	fail("the target starts the thread %s", name);
}
