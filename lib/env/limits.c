#include "env/limits.h"

#include "env/physical.h"
#include "util/text.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

/* The files of one version of the memory controller. */
struct controller {
	const char *file_system, *option; /* that its mount has */
	const char *limits[2], *usage;
	const char *cache_keys[3]; /* in memory.stat: what the kernel frees on demand */
};

/* Above memory.high the kernel does not kill, but it puts every thread that allocates to sleep. */
static const struct controller version_2 = { "cgroup2",
					     NULL,
					     { "memory.max", "memory.high" },
					     "memory.current",
					     { "inactive_file", "active_file", "slab_reclaimable" } };
static const struct controller version_1 = { "cgroup",
					     "memory",
					     { "memory.limit_in_bytes" },
					     "memory.usage_in_bytes",
					     { "total_inactive_file", "total_active_file" } };

static struct {
	pthread_mutex_t lock;
	uint64_t reserve, claimed, pending;
} claims = { .lock = PTHREAD_MUTEX_INITIALIZER };

static uint64_t less(uint64_t amount, uint64_t taken)
{
	return amount - NVL_MIN(amount, taken);
}

/* Returns the number in a file, or with a `key` the number on the line that begins with it. */
static uint64_t read_number(const char *folder, const char *name, const char *key, uint64_t fallback)
{
	char text[8192], *end;
	const char *line = nvl_text_read_file(text, sizeof(text), "%s/%s", folder, name) ? text : NULL;
	size_t key_len = key ? strlen(key) : 0;

	while (line && key && (strncmp(line, key, key_len) != 0 || line[key_len] != ' ')) {
		line = strchr(line, '\n');
		line = line ? line + 1 : NULL;
	}
	if (!line)
		return fallback;

	uint64_t number = strtoull(line + key_len, &end, 10);

	return end == line + key_len ? fallback : number;
}

static void tighten(struct nvl_memory_limit *limit, uint64_t total, uint64_t unused, const char *source)
{
	limit->free = NVL_MIN(limit->free, unused);
	if (total < limit->total) {
		limit->total = total;
		limit->source = source;
	}
}

static void read_cgroup(struct nvl_memory_limit *limit, const struct controller *controller,
			const char *folder)
{
	uint64_t total = UINT64_MAX, used = read_number(folder, controller->usage, NULL, 0);

	for (size_t i = 0; i < NVL_COUNT(controller->limits) && controller->limits[i]; i++) {
		uint64_t value = read_number(folder, controller->limits[i], NULL, UINT64_MAX);

		total = NVL_MIN(total, value);
	}
	/* Version 1 also reports the limits of ancestors that a container cannot see. */
	if (controller == &version_1) {
		uint64_t value = read_number(folder, "memory.stat", "hierarchical_memory_limit", UINT64_MAX);

		total = NVL_MIN(total, value);
		/* It does not say which kernel memory is reclaimable. Only caches, as of inodes, get large.
		 */
		used = less(used, read_number(folder, "memory.kmem.usage_in_bytes", NULL, 0));
	}
	for (size_t i = 0; i < NVL_COUNT(controller->cache_keys) && controller->cache_keys[i]; i++)
		used = less(used, read_number(folder, "memory.stat", controller->cache_keys[i], 0));
	tighten(limit, total, less(total, used), "the cgroup's memory limit");
}

static bool has_word(const char *list, const char *word)
{
	size_t len = strlen(word);

	for (const char *at = list; (at = strstr(at, word)); at += len)
		if ((at == list || at[-1] == ',') && (!at[len] || at[len] == ','))
			return true;
	return false;
}

static FILE *open_own(const char *root, const char *name)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/proc/self/%s", root, name);
	return fopen(path, "re");
}

/* A line of /proc/self/cgroup is "4:memory:/path" in version 1, and "0::/path" in version 2. */
static bool find_own_cgroup(const char *root, const struct controller *controller, char path[PATH_MAX])
{
	FILE *file = open_own(root, "cgroup");
	char line[PATH_MAX];
	bool found = false;

	while (file && !found && fgets(line, sizeof(line), file)) {
		char *rest = line;

		strsep(&rest, ":");

		const char *names = strsep(&rest, ":");

		found = rest && (controller->option ? has_word(names, controller->option) : !*names);
		if (found)
			nvl_text_copy(path, PATH_MAX, strsep(&rest, "\n"));
	}
	if (file)
		fclose(file);
	return found;
}

/* mountinfo writes a space or a backslash in a path as three octal digits after a backslash. */
static void unescape(char *path)
{
	char *to = path;

	for (const char *from = path; *from; from++) {
		bool is_escape = from[0] == '\\' && strspn(from + 1, "01234567") >= 3;

		*to++ = (char)(is_escape ? (from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0')
					 : from[0]);
		from += is_escape ? 3 : 0;
	}
	*to = '\0';
}

/* If this line of mountinfo is a mount that shows the cgroup `own`, reads that cgroup and its ancestors. */
static void read_mount(struct nvl_memory_limit *limit, const char *root, const struct controller *controller,
		       const char *own, const char *line)
{
	char top[PATH_MAX], mount_point[PATH_MAX], folder[3 * PATH_MAX], type[16], options[256];
	const char *tail = strstr(line, " - ");

	if (!tail || sscanf(tail, " - %15s %*s %255s", type, options) != 2 ||
	    strcmp(type, controller->file_system) != 0 ||
	    (controller->option && !has_word(options, controller->option)) ||
	    sscanf(line, "%*s %*s %*s %4095s %4095s", top, mount_point) != 2)
		return;
	unescape(top);
	unescape(mount_point);

	size_t top_len = strcmp(top, "/") != 0 ? strlen(top) : 0;

	if (strncmp(own, top, top_len) != 0 || (own[top_len] && own[top_len] != '/'))
		return;

	char *below_mount = folder + strlen(root) + strlen(mount_point);

	snprintf(folder, sizeof(folder), "%s%s%s", root, mount_point, own + top_len);
	for (char *end = folder + strlen(folder); end; end = strrchr(below_mount, '/')) {
		*end = '\0';
		read_cgroup(limit, controller, folder);
	}
}

static void read_hierarchy(struct nvl_memory_limit *limit, const char *root,
			   const struct controller *controller)
{
	char own[PATH_MAX], *line = NULL;
	size_t size = 0;
	FILE *mounts = find_own_cgroup(root, controller, own) ? open_own(root, "mountinfo") : NULL;

	if (!mounts)
		return;
	while (getline(&line, &size, mounts) > 0)
		read_mount(limit, root, controller, own, line);
	free(line);
	fclose(mounts);
}

/* ZFS shrinks its cache on demand, but MemAvailable counts it as used. A line is "name type value". */
static uint64_t spare_zfs_cache(const char *root)
{
	char path[PATH_MAX], line[128];
	uint64_t size = 0, least = 0;

	snprintf(path, sizeof(path), "%s/proc/spl/kstat/zfs/arcstats", root);

	FILE *file = fopen(path, "re");

	if (!file)
		return 0;
	while (fgets(line, sizeof(line), file)) {
		if (!strncmp(line, "size ", strlen("size ")))
			size = strtoull(strrchr(line, ' '), NULL, 10);
		else if (!strncmp(line, "c_min ", strlen("c_min ")))
			least = strtoull(strrchr(line, ' '), NULL, 10);
	}
	fclose(file);
	return less(size, least);
}

struct nvl_memory_limit nvl_memory_read_limit_below(const char *root)
{
	const uint64_t unknown = UINT64_MAX / KIB;
	uint64_t hugepages = read_number(root, "proc/meminfo", "Hugetlb:", 0);
	struct nvl_memory_limit limit = {
		.total = less(read_number(root, "proc/meminfo", "MemTotal:", unknown), hugepages) * KIB,
		.free = read_number(root, "proc/meminfo", "MemAvailable:", unknown) * KIB,
		.source = "the machine's memory",
	};

	limit.free = NVL_MIN(limit.free, limit.total) + spare_zfs_cache(root);
	read_hierarchy(&limit, root, &version_2);
	read_hierarchy(&limit, root, &version_1);
	return limit;
}

uint64_t nvl_address_space_limit(void)
{
	struct rlimit limit;

	return getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY ? UINT64_MAX : limit.rlim_cur;
}

struct nvl_memory_limit nvl_memory_read_limit(void)
{
	struct nvl_memory_limit limit = nvl_memory_read_limit_below("");

	/* The other half is for libraries, stacks and the unused part of the arena. */
	tighten(&limit, nvl_address_space_limit() / 2, UINT64_MAX, "half of ulimit -v");
	return limit;
}

void nvl_memory_set_reserve(uint64_t size)
{
	nvl_store(claims.reserve, size);
}

uint64_t nvl_memory_unclaimed(void)
{
	return NVL_MIN(less(nvl_memory_read_limit().total, nvl_load(claims.claimed)), nvl_physical_size());
}

int nvl_memory_claim(uint64_t size, struct nvl_error *err)
{
	pthread_mutex_lock(&claims.lock);

	struct nvl_memory_limit limit = nvl_memory_read_limit();
	uint64_t reserve = nvl_load(claims.reserve), claimed = claims.claimed;
	uint64_t unclaimed = less(limit.total, claimed + reserve);
	/* A part of the reserve is in use already, and so is missing from `free`. */
	uint64_t room = NVL_MIN(unclaimed, less(limit.free, claims.pending + reserve / 2));

	if (size <= room) {
		nvl_store(claims.claimed, claimed + size);
		claims.pending += size;
	}
	pthread_mutex_unlock(&claims.lock);
	if (size <= room)
		return 0;
	return nvl_fail(err, ENOMEM,
			"Cannot allocate memory: %" PRIu64 " MiB are needed and %" PRIu64
			" are free: %s is %" PRIu64 " MiB, RAM disks have %" PRIu64
			", serving hosts needs %" PRIu64 "%s",
			size / MIB, room / MIB, limit.source, limit.total / MIB, claimed / MIB, reserve / MIB,
			room < unclaimed ? ", and more is in use" : "");
}

void nvl_memory_settle_claim(uint64_t size)
{
	pthread_mutex_lock(&claims.lock);
	claims.pending -= size;
	pthread_mutex_unlock(&claims.lock);
}

void nvl_memory_drop_claim(uint64_t size)
{
	pthread_mutex_lock(&claims.lock);
	nvl_store(claims.claimed, claims.claimed - size);
	pthread_mutex_unlock(&claims.lock);
}

void nvl_memory_inherit_claim(uint64_t size)
{
	pthread_mutex_lock(&claims.lock);
	nvl_store(claims.claimed, claims.claimed + size);
	pthread_mutex_unlock(&claims.lock);
}
