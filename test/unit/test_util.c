#include "unit.h"

#include "env/pci.h"
#include "util/cpus.h"
#include "util/text.h"
#include "util/uuid.h"

static bool cpus_are(const char *text, const char *expected)
{
	cpu_set_t set;
	char list[128];

	if (nvl_cpus_parse(text, &set, NULL))
		return !expected;
	return expected && !strcmp(nvl_cpus_format(&set, list, sizeof(list)), expected);
}

TEST(core_masks_and_lists)
{
	CHECK(cpus_are("0x1", "0"));
	CHECK(cpus_are("F0", "4-7"));
	CHECK(cpus_are("0x10000000000000003", "0-1,64"));
	CHECK(cpus_are("1,00000000", "32"));
	CHECK(cpus_are("[1,3,5-7]", "1,3,5-7"));
	CHECK(cpus_are("[ 1, 2 ]", "1-2"));
	for (const char *const *bad = (const char *const[]){ "", "0", "0x", "[]", "[1", "[3-1]", "[1024]",
							     "[-1]", "0xg", "[1]x", NULL };
	     *bad; bad++)
		CHECK(cpus_are(*bad, NULL));
}

TEST(core_maps)
{
	static struct nvl_cores cores;

	REQUIRE(!nvl_cores_from_map("7,(1,2)@(4-5),0@3", &cores, NULL));
	CHECK(cores.count == 4 && cores.core[0].id == 0 && cores.core[2].id == 2 && cores.core[3].id == 7);
	CHECK(nvl_cpus_first(&cores.core[0].cpus) == 3 && nvl_cpus_first(&cores.core[3].cpus) == 7);
	CHECK(CPU_COUNT(&cores.core[1].cpus) == 2 && nvl_cpus_first(&cores.core[1].cpus) == 4);
	CHECK(nvl_cores_from_map("0@1,0@2", &cores, NULL) == -EINVAL);
	CHECK(nvl_cores_from_map("0@", &cores, NULL) == -EINVAL);
	CHECK(nvl_cores_from_map("0-128", &cores, NULL) == -EINVAL);
}

TEST(pci_addresses)
{
	char address[NVL_PCI_ADDRESS_SIZE];

	CHECK(!nvl_pci_parse_address("B3:00.0", address, NULL) && !strcmp(address, "0000:b3:00.0"));
	CHECK(!nvl_pci_parse_address("10000.01.1f.7", address, NULL) && !strcmp(address, "10000:01:1f.7"));
	for (const char *const *bad = (const char *const[]){ "", "1.0", "0:0:20.0", "0:100:0.0", "0:0:0.8",
							     "0:0:0.0.0", "../0:0.0", "0:0:0.", NULL };
	     *bad; bad++)
		CHECK(nvl_pci_parse_address(*bad, address, NULL) == -EINVAL);
}

TEST(escaped_text_is_always_printable)
{
	char raw[24], escaped[32];

	nvl_text_escape(escaped, sizeof(escaped), "a\n\xc3\xa9\xc3\x1b");
	CHECK(!strcmp(escaped, "a\\x0a\xc3\xa9\\xc3\\x1b"));
	CHECK(!nvl_text_is_printable("\xc0\xaf") && !nvl_text_is_printable("\xed\xa0\x80") &&
	      !nvl_text_is_printable("\xc2\x9b"));
	for (unsigned round = 0; round < 5000; round++) {
		for (size_t i = 0; i < sizeof(raw); i++)
			raw[i] = (char)(i + 1 < sizeof(raw) ? 1 + random_below(255) : 0);
		nvl_text_escape(escaped, 1 + random_below(sizeof(escaped)), raw);
		REQUIRE(nvl_text_is_printable(escaped));
	}
}

/* Hosts store these. The expected value is the start of `printf 'nvlane drive 1b36 QEMU 1' | sha256sum`. */
TEST(derived_uuids_never_change)
{
	struct nvl_uuid uuid, again;
	char text[NVL_UUID_TEXT_SIZE];

	nvl_uuid_derive(&uuid, "nvlane drive %04x %s %u", 0x1b36, "QEMU", 1);
	CHECK(!strcmp(nvl_uuid_format(&uuid, text), "631c3114-525c-8a5f-be32-9bff3fddab6d"));
	CHECK(nvl_uuid_parse(text, &again) && nvl_uuid_equal(&uuid, &again));
}
