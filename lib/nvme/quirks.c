/* Which drive has which quirk is known from the drivers of Linux 6.12 and SPDK 26.05. Their other quirks
 * concern what nvlane does not use: interrupts, power states, SGLs, and trust in a drive's own identifiers.
 */
#include "nvme/quirks.h"

#include "util/log.h"
#include "util/text.h"

#define EARLY_INTEL_DC (NVL_QUIRK_STRIPES | NVL_QUIRK_PAUSE_AFTER_PCI_RESET)

static const struct {
	uint16_t vendor, device;
	unsigned quirks;
} drives[] = {
	{ 0x126f, 0x2263, NVL_QUIRK_NO_DESCRIPTORS },	   /* Silicon Motion SM2263 */
	{ 0x144d, 0xa809, NVL_QUIRK_NO_WRITE_ZEROES },	   /* Samsung MZALQ256HBJD */
	{ 0x144d, 0xa80b, NVL_QUIRK_NO_WRITE_ZEROES },	   /* Samsung PM9B1 */
	{ 0x144d, 0xa821, NVL_QUIRK_PAUSE_AFTER_DISABLE }, /* Samsung PM1725 */
	{ 0x144d, 0xa822, NVL_QUIRK_PAUSE_AFTER_DISABLE | NVL_QUIRK_NO_WRITE_ZEROES }, /* Samsung PM1725a */
	{ 0x144d, 0xa826, NVL_QUIRK_PAUSE_AFTER_DISABLE },			       /* Samsung */
	{ 0x15b7, 0x2001, NVL_QUIRK_NO_WRITE_ZEROES },				       /* SanDisk Skyhawk */
	{ 0x1987, 0x5019, NVL_QUIRK_NO_WRITE_ZEROES },				       /* Phison E19 */
	{ 0x1987, 0x5021, NVL_QUIRK_NO_WRITE_ZEROES },				       /* Phison E21 */
	{ 0x1b4b, 0x1092, NVL_QUIRK_NO_DESCRIPTORS },				       /* Lexar */
	{ 0x1bb1, 0x0100, NVL_QUIRK_PAUSE_AFTER_DISABLE | NVL_QUIRK_NO_DESCRIPTORS },  /* Seagate Nytro */
	{ 0x1c58, 0x0003, NVL_QUIRK_PAUSE_AFTER_DISABLE },			       /* HGST */
	{ 0x1c58, 0x0023, NVL_QUIRK_PAUSE_AFTER_DISABLE },			       /* WDC SN200 */
	{ 0x1c5c, 0x1504, NVL_QUIRK_NO_WRITE_ZEROES },				       /* SK hynix PC400 */
	{ 0x1c5c, 0x1d59, NVL_QUIRK_NO_WRITE_ZEROES },				       /* SK hynix BC901 */
	{ 0x1c5f, 0x0540, NVL_QUIRK_PAUSE_AFTER_DISABLE },			       /* Memblaze PBlaze4 */
	{ 0x1cc4, 0x6302, NVL_QUIRK_NO_WRITE_ZEROES },				       /* UMIS */
	{ 0x1cc4, 0x6303, NVL_QUIRK_NO_WRITE_ZEROES },				       /* UMIS */
	{ 0x1d97, 0x2263, NVL_QUIRK_NO_WRITE_ZEROES },				       /* SPCC */
	{ 0x2646, 0x5016, NVL_QUIRK_NO_WRITE_ZEROES },				       /* Kingston OM3PGP4 */
	{ 0x2646, 0x5018, NVL_QUIRK_NO_WRITE_ZEROES },				       /* Kingston OM8SFP4 */
	{ 0x2646, 0x501a, NVL_QUIRK_NO_WRITE_ZEROES },				       /* Kingston OM8PGP4 */
	{ 0x2646, 0x501b, NVL_QUIRK_NO_WRITE_ZEROES },				       /* Kingston OM8PGP4 */
	{ 0x2646, 0x501e, NVL_QUIRK_NO_WRITE_ZEROES },				       /* Kingston OM3PGP4 */
	{ 0x2646, 0x502f, NVL_QUIRK_NO_WRITE_ZEROES },				       /* Kingston OM3SGP4 */
	{ 0x8086, 0x0953, EARLY_INTEL_DC },	       /* Intel 750, P3500, P3600, P3700 */
	{ 0x8086, 0x0a53, EARLY_INTEL_DC },	       /* Intel P3520 */
	{ 0x8086, 0x0a54, EARLY_INTEL_DC },	       /* Intel P4500, P4600 */
	{ 0x8086, 0x0a55, NVL_QUIRK_STRIPES },	       /* Dell's P4600 */
	{ 0x8086, 0x0b60, NVL_QUIRK_STRIPES },	       /* Intel P5500 series */
	{ 0x8086, 0x5845, NVL_QUIRK_NO_WRITE_ZEROES }, /* QEMU before 5.2 */
	{ 0x8086, 0xf1a5, NVL_QUIRK_NO_WRITE_ZEROES | NVL_QUIRK_MEDIUM_PRIORITY }, /* Intel 600p, P3100 */
};

/* In the order of their bits. */
static const char *const names[] = {
	"no Write Zeroes",   "a pause after a disable",	 "a pause after a PCI reset",
	"splits at stripes", "no namespace descriptors", "queues of medium priority",
};

void nvl_nvme_find_quirks(struct nvl_nvme_ctrlr *ctrlr, uint16_t vendor, uint16_t device)
{
	const char *found[NVL_COUNT(names) + 1] = { 0 };
	char text[256];

	for (size_t i = 0; i < NVL_COUNT(drives); i++)
		if (drives[i].vendor == vendor && drives[i].device == device)
			ctrlr->quirks = drives[i].quirks;
	for (size_t bit = 0, count = 0; bit < NVL_COUNT(names); bit++)
		if (ctrlr->quirks >> bit & 1)
			found[count++] = names[bit];
	if (ctrlr->quirks)
		nvl_notice("drive %s is a %04x:%04x, which needs: %s", ctrlr->address, vendor, device,
			   nvl_text_join(text, sizeof(text), found));
}
