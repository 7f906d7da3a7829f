/* The machines that run the tests have one version of cgroups each, so these read made-up files. */
#include "unit.h"

#include "env/limits.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

static char root[32];

static void put(const char *name, const char *text)
{
	char path[256];

	snprintf(path, sizeof(path), "%s/%s", root, name);
	for (char *slash = path + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
		*slash = '\0';
		mkdir(path, 0700);
	}

	FILE *file = fopen(path, "w");

	REQUIRE(file);
	fputs(text, file);
	fclose(file);
}

static void make_machine(const char *cgroup, const char *mounts)
{
	snprintf(root, sizeof(root), "/tmp/nvl-limits-XXXXXX");
	REQUIRE(mkdtemp(root));
	put("proc/meminfo", "MemTotal: 9216 kB\nMemAvailable: 6144 kB\nHugetlb: 1024 kB\n");
	put("proc/self/cgroup", cgroup);
	put("proc/self/mountinfo", mounts);
}

static int remove_entry(const char *path, NVL_UNUSED const struct stat *about, NVL_UNUSED int type,
			NVL_UNUSED struct FTW *where)
{
	return remove(path);
}

static bool ends_with_limit(uint64_t total, uint64_t unused, const char *source)
{
	struct nvl_memory_limit limit = nvl_memory_read_limit_below(root);

	nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
	return limit.total == total && limit.free == unused && strstr(limit.source, source);
}

TEST(without_a_cgroup_the_limit_is_the_memory_outside_hugepages)
{
	make_machine("", "");
	CHECK(ends_with_limit((uint64_t)8 * MIB, (uint64_t)6 * MIB, "machine"));
}

TEST(version_2_has_the_tightest_limit_and_the_least_room_of_all_ancestors)
{
	make_machine("0::/a/b/c\n", "1 0 0:1 / / rw - ext4 /dev/a rw\n"
				    "2 1 0:2 / /c\\040g rw shared:9 - cgroup2 cgroup2 rw,nsdelegate\n");
	put("c g/a/b/c/memory.max", "max\n");
	put("c g/a/b/memory.max", "5000\n");
	put("c g/a/b/memory.high", "4000\n");
	put("c g/a/memory.max", "9000\n");
	put("c g/a/memory.current", "8900\n");
	put("c g/a/memory.stat", "anon 8000\nfile 900\ninactive_file 200\nactive_file 300\n");
	CHECK(ends_with_limit(4000, 600, "cgroup"));
}

TEST(caches_that_shrink_on_demand_count_as_unused)
{
	make_machine("0::/\n", "2 1 0:2 / /cg rw - cgroup2 cgroup rw\n");
	put("cg/memory.max", "7000\n");
	put("cg/memory.current", "7000\n");
	put("cg/memory.stat", "active_file 1000\nslab_reclaimable 4000\nslab_unreclaimable 500\n");
	CHECK(ends_with_limit(7000, 5000, "cgroup"));

	make_machine("4:memory:/\n", "2 1 0:2 / /cg rw - cgroup cgroup rw,memory\n");
	put("cg/memory.limit_in_bytes", "7000\n");
	put("cg/memory.usage_in_bytes", "7000\n");
	put("cg/memory.kmem.usage_in_bytes", "4000\n");
	CHECK(ends_with_limit(7000, 4000, "cgroup"));

	make_machine("", "");
	put("proc/spl/kstat/zfs/arcstats",
	    "name   type data\nc_min  4    1000\nsize   4    5000\nhdr_size 4  70\n");
	CHECK(ends_with_limit((uint64_t)8 * MIB, (uint64_t)6 * MIB + 4000, "machine"));
}

TEST(a_container_sees_its_cgroup_at_the_top_of_the_mount)
{
	make_machine("0::/\n", "2 1 0:2 / /cg rw - cgroup2 cgroup rw\n");
	put("cg/memory.max", "7000\n");
	CHECK(ends_with_limit(7000, 7000, "cgroup"));

	make_machine("5:cpu:/other\n4:memory:/docker/x\n0::/\n",
		     "2 1 0:2 /docker/xy /wrong rw - cgroup cgroup rw,memory\n"
		     "3 1 0:2 /docker/x /cg rw - cgroup cgroup rw,memory\n");
	put("wrong/memory.limit_in_bytes", "1\n");
	put("cg/memory.limit_in_bytes", "9223372036854771712\n");
	put("cg/memory.usage_in_bytes", "1000\n");
	put("cg/memory.stat", "hierarchical_memory_limit 3000\ntotal_inactive_file 100\n");
	CHECK(ends_with_limit(3000, 2100, "cgroup"));
}
