/* The memory of RAM disks.
 *
 * It lies in memfds, so that it outlasts an exec. Descriptors are limited, so all disks share one sparse file
 * of hugepages and one of ordinary pages. Each disk takes the next offsets, which are never used again. */
#include "env/bulk.h"

#include "env/env.h"
#include "env/limits.h"
#include "env/pages.h"
#include "util/assert.h"
#include "util/list.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define FILE_SIZE_MAX (UINT64_C(1) << 60)
/* Each request for transparent hugepages interrupts every CPU, so one covers several. */
#define COLLAPSE_STEP (16 * NVL_HUGE_PAGE)

struct extent {
	uint64_t start, end;
};

struct nvl_bulk_file {
	struct nvl_list link;
	int fd;
	bool is_huge;
	uint64_t size, next;
	unsigned users;
	uint64_t id;   /* by which a handover record names it */
	bool is_saved; /* a disk in the record that is being written lies in it */
	/* An inherited file has one more user until it is known which of its bytes are still needed. */
	bool is_inherited;
	struct extent *taken;
	size_t taken_count;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct nvl_list files = { .next = &files, .prev = &files };

static struct nvl_bulk_file *list_file(int fd, bool is_huge, uint64_t size)
{
	struct nvl_bulk_file *file = malloc(sizeof(*file));

	nvl_assert_locked(&lock);
	if (!file) {
		close(fd);
		return NULL;
	}
	*file = (struct nvl_bulk_file){ .fd = fd, .is_huge = is_huge, .size = size };
	nvl_list_append(&files, &file->link);
	return file;
}

/* ulimit -f applies to a memfd, but only when it grows. So the file gets its final size at once. */
static struct nvl_bulk_file *create_file(bool is_huge, size_t needed)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };

	getrlimit(RLIMIT_FSIZE, &limit);

	uint64_t size = NVL_MIN(limit.rlim_cur, FILE_SIZE_MAX) / NVL_HUGE_PAGE * NVL_HUGE_PAGE;
	unsigned flags = is_huge ? MFD_HUGETLB | (unsigned)NVL_HUGE_PAGE_SHIFT << MAP_HUGE_SHIFT : 0;
	int fd = size < needed ? -1 : memfd_create("nvlane-ram-disks", MFD_CLOEXEC | flags);

	if (fd < 0)
		return NULL;
	if (!ftruncate(fd, (off_t)size))
		return list_file(fd, is_huge, size);
	close(fd);
	return NULL;
}

static bool take_offsets(struct nvl_bulk *bulk, bool is_huge)
{
	pthread_mutex_lock(&lock);
	nvl_list_for_each(file, &files, struct nvl_bulk_file, link)
		if (file->is_huge == is_huge && !file->is_inherited && bulk->size <= file->size - file->next)
			bulk->file = file;
	bulk->file = bulk->file ?: create_file(is_huge, bulk->size);
	if (bulk->file) {
		bulk->offset = bulk->file->next;
		bulk->file->next += bulk->size;
		bulk->file->users++;
	}
	pthread_mutex_unlock(&lock);
	return bulk->file;
}

static void put_file(struct nvl_bulk_file *file)
{
	nvl_assert_locked(&lock);
	if (--file->users)
		return;
	nvl_list_remove(&file->link);
	close(file->fd);
	free(file);
}

/* Only whole hugepages are removed. The kernel would zero a part of one in place, even while it sends from
 * it. */
static void punch(const struct nvl_bulk_file *file, uint64_t start, uint64_t end)
{
	if (start < end)
		fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)start,
			  (off_t)(end - start));
}

static void give_back(struct nvl_bulk *bulk)
{
	/* munmap holds the lock on the process's mappings, which a reactor needs to grow its pool. */
	for (size_t at = 0; bulk->memory && at < bulk->size; at += NVL_HUGE_PAGE)
		munmap(bulk->memory + at, NVL_HUGE_PAGE);
	bulk->memory = NULL;
	if (!bulk->file)
		return;
	punch(bulk->file, bulk->offset, bulk->offset + bulk->size);
	pthread_mutex_lock(&lock);
	put_file(bulk->file);
	pthread_mutex_unlock(&lock);
	bulk->file = NULL;
}

/* A reservation of hugepages would belong to the file, and could outlast the disk. */
static bool map(struct nvl_bulk *bulk)
{
	int protection = PROT_READ | PROT_WRITE;
	void *memory = nvl_pages_map_aligned(NULL, bulk->size, bulk->file ? PROT_NONE : protection, 0);

	if (!memory)
		return false;
	if (bulk->file && mmap(memory, bulk->size, protection, MAP_SHARED | MAP_FIXED | MAP_NORESERVE,
			       bulk->file->fd, (off_t)bulk->offset) == MAP_FAILED) {
		munmap(memory, bulk->size);
		return false;
	}
	bulk->memory = memory;
	madvise(memory, bulk->size, MADV_HUGEPAGE);
	madvise(memory, bulk->size, MADV_DONTDUMP);
	return true;
}

/* Touching a page of a file that gets no memory would raise SIGBUS. MADV_POPULATE_WRITE returns an error
 * instead, and before Linux 5.14 fallocate does. After an upgrade a file holds data, and hosts may be writing
 * to it, so its pages are only read. Private memory is always new, and gets a page only by a write. */
static bool populate(const struct nvl_bulk *bulk, size_t at, size_t len)
{
	if (!madvise(bulk->memory + at, len, MADV_POPULATE_WRITE))
		return true;
	if (errno == EFAULT || errno == ENOMEM)
		return false;
	if (bulk->file &&
	    TEMP_FAILURE_RETRY(fallocate(bulk->file->fd, 0, (off_t)(bulk->offset + at), (off_t)len)))
		return false;
	for (volatile uint8_t *page = bulk->memory + at; page < bulk->memory + at + len; page += NVL_PAGE) {
		if (bulk->file)
			(void)*page;
		else
			*page = 0;
	}
	return true;
}

/* Files get no transparent hugepages by default. MADV_COLLAPSE, of Linux 6.1, gives them whatever the setting
 * is, wherever 2 MiB have at least one page. */
static void ask_for_hugepages(const struct nvl_bulk *bulk, size_t start, size_t end)
{
	for (size_t at = start; at < end; at += NVL_HUGE_PAGE)
		populate(bulk, at, NVL_PAGE);
	/* A page that the kernel holds for a moment gives EAGAIN. */
	if (madvise(bulk->memory + start, end - start, MADV_COLLAPSE) && errno == EAGAIN)
		madvise(bulk->memory + start, end - start, MADV_COLLAPSE);
}

/* Every page is made now, because that would stall a reactor, and every host of its core. Each call holds the
 * lock on the process's mappings, and so is kept short. */
static bool map_and_fill(struct nvl_bulk *bulk, int node)
{
	bool is_filled = map(bulk);

	if (is_filled)
		nvl_pages_prefer_node(bulk->memory, bulk->size, node);
	for (size_t at = 0; is_filled && at < bulk->size; at += NVL_HUGE_PAGE) {
		if (bulk->file && !bulk->file->is_huge && at % COLLAPSE_STEP == 0)
			ask_for_hugepages(bulk, at, NVL_MIN(at + COLLAPSE_STEP, bulk->size));
		is_filled = populate(bulk, at, NVL_HUGE_PAGE);
	}
	if (!is_filled)
		give_back(bulk);
	return is_filled;
}

/* Hugepages are set aside already, so they count against no limit but that on address space. With physical
 * addresses, they are kept for I/O buffers, which can use no other pages. */
static bool take_hugepages(struct nvl_bulk *bulk, int node)
{
	if (!nvl_env_has_hugepages() || nvl_dma_is_physical() || bulk->size > nvl_address_space_limit() / 2 ||
	    !nvl_pages_can_reserve(bulk->size, NVL_HUGE_PAGE))
		return false;
	if (take_offsets(bulk, true))
		return map_and_fill(bulk, node);
	bulk->memory = nvl_pages_map_huge(NULL, bulk->size, NVL_HUGE_PAGE_SHIFT, node);
	if (bulk->memory)
		madvise(bulk->memory, bulk->size, MADV_DONTDUMP);
	return bulk->memory;
}

int nvl_bulk_alloc(struct nvl_bulk *bulk, size_t size, int node, struct nvl_error *err)
{
	nvl_assert_may_block();
	*bulk = (struct nvl_bulk){ .size = NVL_ROUND_UP(size, NVL_HUGE_PAGE) };

	bool has_hugepages = take_hugepages(bulk, node);
	int rc = has_hugepages ? 0 : nvl_memory_claim(bulk->size, err);

	if (has_hugepages || rc)
		return rc;
	take_offsets(bulk, false); /* without a file it gets private memory, which only upgrades mind */
	bulk->is_claimed = map_and_fill(bulk, node);
	nvl_memory_settle_claim(bulk->size);
	if (bulk->is_claimed)
		return 0;
	nvl_memory_drop_claim(bulk->size);
	return nvl_fail(err, ENOMEM, "Cannot allocate memory: the kernel refuses %zu MiB", bulk->size / MIB);
}

void nvl_bulk_free(struct nvl_bulk *bulk)
{
	give_back(bulk);
	if (bulk->is_claimed)
		nvl_memory_drop_claim(bulk->size);
}

int nvl_bulk_check_survives(const struct nvl_bulk *bulk, struct nvl_error *err)
{
	if (bulk->file)
		return 0;
	return nvl_fail(
		err, ENOTSUP,
		"its contents would be lost: when it was created, ulimit -f was below its %zu MiB, or "
		"memfd_create failed",
		bulk->size / MIB);
}

void nvl_bulk_fault_in(const struct nvl_bulk *bulk)
{
	for (size_t at = 0; at < bulk->size; at += NVL_HUGE_PAGE)
		populate(bulk, at, NVL_HUGE_PAGE);
}

void nvl_bulk_save(const struct nvl_bulk *bulk, struct nvl_writer *writer)
{
	bulk->file->is_saved = true;
	nvl_save_uint(writer, "memory_file", (uint64_t)bulk->file->fd);
	nvl_save_uint(writer, "memory_offset", bulk->offset);
	nvl_save_uint(writer, "memory_size", bulk->size);
}

/* A file that only deleted disks use may be closed at any moment, so it is left out. */
void nvl_bulk_save_files(struct nvl_writer *writer)
{
	nvl_save_list(writer, "memory_files");
	pthread_mutex_lock(&lock);
	nvl_list_for_each(file, &files, struct nvl_bulk_file, link) {
		if (!file->is_saved)
			continue;
		file->is_saved = false;
		nvl_save_object(writer, NULL);
		nvl_save_uint(writer, "id", (uint64_t)file->fd);
		nvl_save_fd(writer, "file", file->fd);
		nvl_save_bool(writer, "hugepages", file->is_huge);
		nvl_save_end(writer);
	}
	pthread_mutex_unlock(&lock);
	nvl_save_end(writer);
}

static int inherit_file(struct nvl_reader saved, struct nvl_error *err)
{
	int fd = nvl_saved_fd(saved, "file");
	struct stat about;

	if (fd < 0 || fstat(fd, &about))
		return nvl_fail(err, EBADF, "the memory of the RAM disks has not been handed over");

	struct nvl_bulk_file *file =
		list_file(fd, nvl_saved_bool(saved, "hugepages"), (uint64_t)about.st_size);

	if (!file)
		return nvl_fail_no_memory(err);
	file->id = nvl_saved_uint(saved, "id", UINT64_MAX);
	file->is_inherited = true;
	file->users = 1;
	return 0;
}

int nvl_bulk_inherit_files(struct nvl_reader disks, struct nvl_error *err)
{
	int rc = 0;

	pthread_mutex_lock(&lock);
	nvl_for_each_saved(saved, disks, "memory_files")
		rc = rc ?: inherit_file(saved, err);
	pthread_mutex_unlock(&lock);
	return rc;
}

static int take_extent(struct nvl_bulk *bulk, uint64_t id, struct nvl_error *err)
{
	nvl_list_for_each(file, &files, struct nvl_bulk_file, link)
		if (file->is_inherited && file->id == id)
			bulk->file = file;

	struct nvl_bulk_file *file = bulk->file;

	if (!file || bulk->offset % NVL_HUGE_PAGE || bulk->offset + bulk->size > file->size)
		return nvl_fail(err, EBADMSG, "the handover record does not say where its memory is");

	struct extent *taken = reallocarray(file->taken, file->taken_count + 1, sizeof(*taken));

	if (!taken)
		return nvl_fail_no_memory(err);
	file->taken = taken;
	if (!map(bulk))
		return nvl_fail(err, ENOMEM, "cannot map its %zu MiB: %m", bulk->size / MIB);
	taken[file->taken_count++] = (struct extent){ bulk->offset, bulk->offset + bulk->size };
	file->users++;
	return 0;
}

int nvl_bulk_inherit(struct nvl_bulk *bulk, size_t size, struct nvl_reader disk, struct nvl_error *err)
{
	*bulk = (struct nvl_bulk){ .size = NVL_ROUND_UP(size, NVL_HUGE_PAGE),
				   .offset = nvl_saved_uint(disk, "memory_offset", FILE_SIZE_MAX) };
	if (nvl_saved_uint(disk, "memory_size", FILE_SIZE_MAX) != bulk->size)
		return nvl_fail(err, EBADMSG, "the memory that was handed over has another size");
	pthread_mutex_lock(&lock);

	int rc = take_extent(bulk, nvl_saved_uint(disk, "memory_file", UINT64_MAX), err);

	pthread_mutex_unlock(&lock);
	bulk->is_claimed = !rc && !bulk->file->is_huge;
	if (bulk->is_claimed)
		nvl_memory_inherit_claim(bulk->size);
	return rc;
}

static int by_start(const void *one, const void *other)
{
	const struct extent *a = one, *b = other;

	return (a->start > b->start) - (a->start < b->start);
}

static void free_gaps(struct nvl_bulk_file *file)
{
	if (file->taken_count)
		qsort(file->taken, file->taken_count, sizeof(*file->taken), by_start);
	for (size_t i = 0; i < file->taken_count; i++) {
		punch(file, file->next, file->taken[i].start);
		file->next = NVL_MAX(file->next, file->taken[i].end);
	}
	punch(file, file->next, file->size);
	free(file->taken);
	file->is_inherited = false;
	put_file(file);
}

void nvl_bulk_free_unclaimed(void)
{
	pthread_mutex_lock(&lock);
	nvl_list_for_each(file, &files, struct nvl_bulk_file, link)
		if (file->is_inherited)
			free_gaps(file);
	pthread_mutex_unlock(&lock);
}
