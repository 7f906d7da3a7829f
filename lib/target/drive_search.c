/* Only Identify tells which drive a PCI function is, and to send it nvlane must take the function for a
 * moment. So the search is the last resort. It leaves out every function that sysfs can rule out, and asks
 * each of the others once for as long as it stays bound. It creates no I/O queue, so it cannot write. */
#include "target/drive_search.h"

#include "env/pci.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"

#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICES "/sys/bus/pci/devices/"
#define DRIVERS "/sys/bus/pci/drivers/"
#define SERIAL_MARK ", serial "
#define SIGHTINGS_MAX 256U
#define PAUSE_AFTER_FAILURE (5 * SEC)

/* What was found at an address. It counts until it expires, or the function is bound anew. */
struct sighting {
	char address[NVL_PCI_ADDRESS_SIZE];
	char identity[NVL_DRIVE_IDENTITY_SIZE]; /* empty if the function could not be asked */
	ino_t binding;
	uint64_t expires_at;
};

static struct sighting sightings[SIGHTINGS_MAX];
static unsigned next_sighting;

static bool is_under_uio(const char *address)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), DRIVERS "uio_pci_generic/%s", address);
	return !access(path, F_OK);
}

void nvl_drive_identify(const struct nvl_nvme_ctrlr *ctrlr, char identity[NVL_DRIVE_IDENTITY_SIZE])
{
	char text[NVL_DRIVE_IDENTITY_SIZE];

	snprintf(text, sizeof(text), "%04x %s" SERIAL_MARK "%s", ctrlr->id.vendor, ctrlr->id.model,
		 ctrlr->id.serial);
	nvl_text_escape(identity, NVL_DRIVE_IDENTITY_SIZE, text);
}

/* Sysfs makes this link anew, with another inode number, each time that the function is bound to vfio-pci.
 * Returns 0 if it is not bound. */
static ino_t binding_of(const char *address)
{
	char path[PATH_MAX];
	struct stat about;

	snprintf(path, sizeof(path), DRIVERS "%s/%s", is_under_uio(address) ? "uio_pci_generic" : "vfio-pci",
		 address);
	return lstat(path, &about) ? 0 : about.st_ino;
}

static bool has_attribute(const char *address, const char *name, const char *value)
{
	char text[32];

	return nvl_text_read_file(text, sizeof(text), DEVICES "%s/%s", address, name) && !strcmp(text, value);
}

/* If nothing is known of the address, the result is blank and has expired. */
static struct sighting *sighting_at(const char *address)
{
	struct sighting *sighting = sightings;
	ino_t binding = binding_of(address);

	while (sighting < sightings + SIGHTINGS_MAX && strcmp(sighting->address, address) != 0)
		sighting++;
	if (sighting == sightings + SIGHTINGS_MAX)
		sighting = &sightings[next_sighting++ % SIGHTINGS_MAX];
	else if (binding && sighting->binding == binding)
		return sighting;
	*sighting = (struct sighting){ .binding = binding };
	NVL_TEXT_COPY(sighting->address, address);
	return sighting;
}

static void note_drive(struct sighting *sighting, const struct nvl_nvme_ctrlr *ctrlr)
{
	nvl_drive_identify(ctrlr, sighting->identity);
	sighting->expires_at = UINT64_MAX;
}

/* Gives ESTALE, and leaves the drive free, if it is another one. */
static int attach_at(const struct nvl_controller_opts *opts, const struct nvl_controller_env *env,
		     struct nvl_controller **out, struct nvl_error *err)
{
	struct sighting *sighting = sighting_at(opts->at.traddr);

	if (!*sighting->identity || !strcmp(sighting->identity, opts->identity)) {
		int rc = nvl_controller_attach(opts, env, out, err);

		if (rc)
			return rc;
		note_drive(sighting, (*out)->ctrlr);
		if (!strcmp(sighting->identity, opts->identity))
			return 0;
		nvl_controller_detach(*out);
	}
	return nvl_fail(err, ESTALE,
			"the drive at %s is not what controller '%s' had, so it is not served: it was '%s', "
			"and is now '%s'; put the old one back, or take this one with "
			"bdev_accept_replacement for one of the controller's bdevs",
			opts->at.traddr, opts->name, opts->identity, sighting->identity);
}

/* Returns the identity of the drive at `address`, or "". Attaching refuses a function that is no NVMe drive,
 * or that the admin has excluded, before it touches anything. */
static const char *ask(const char *address, const struct nvl_controller_env *env)
{
	struct sighting *sighting = sighting_at(address);
	uint64_t began = nvl_clock_now();
	struct nvl_nvme_ctrlr *ctrlr;

	if (began < sighting->expires_at)
		return sighting->identity;
	if (nvl_nvme_attach_pcie(address, env->nvme_opts, 0, NULL, &ctrlr, NULL)) {
		uint64_t now = nvl_clock_now();

		/* A broken drive can take minutes to fail, and no other drive is attached meanwhile. */
		sighting->expires_at = now + PAUSE_AFTER_FAILURE + 10 * (now - began);
		return "";
	}
	note_drive(sighting, ctrlr);
	nvl_nvme_detach(ctrlr);
	nvl_notice("the search for a drive that has moved has seen '%s' at %s", sighting->identity, address);
	return sighting->identity;
}

/* vfio-pci enables a function exactly while somebody has it open. VFIO itself keeps out only other processes,
 * and so would not protect a drive of a program that embeds nvlane. Under UIO, opening a function checks that
 * itself. */
static bool is_candidate(const char *address, const struct nvl_controller_opts *opts)
{
	char vendor[8];

	snprintf(vendor, sizeof(vendor), "0x%.4s", opts->identity);
	return strcmp(address, opts->at.traddr) != 0 && has_attribute(address, "vendor", vendor) &&
	       (has_attribute(address, "enable", "0") || is_under_uio(address));
}

/* Of several functions with one identity, none can be trusted. */
static bool search(const struct nvl_controller_opts *opts, const struct nvl_controller_env *env,
		   char found[NVL_PCI_ADDRESS_SIZE])
{
	unsigned candidates = 0, matches = 0;
	glob_t all;

	if (!nvl_pci_list_bound(&all))
		return false;
	for (size_t i = 0; i < all.gl_pathc && candidates < SIGHTINGS_MAX / 2; i++) {
		const char *address = strrchr(all.gl_pathv[i], '/') + 1;

		if (!is_candidate(address, opts))
			continue;
		candidates++;
		if (!strcmp(ask(address, env), opts->identity)) {
			nvl_text_copy(found, NVL_PCI_ADDRESS_SIZE, address);
			matches++;
		}
	}
	globfree(&all);
	return matches == 1;
}

/* Whether the drive may be at its address, and only has yet to be bound. That is no reason to ask others. */
static bool may_be_unbound(const struct nvl_controller_opts *opts)
{
	const char *address = opts->at.traddr, *serial = strstr(opts->identity, SERIAL_MARK);
	char text[PATH_MAX];
	glob_t found;

	if (binding_of(address) || !has_attribute(address, "class", NVL_PCI_CLASS_NVME))
		return false;
	/* The kernel's driver, if it has the drive, tells the serial number. */
	snprintf(text, sizeof(text), DEVICES "%s/nvme/*/serial", address);
	if (!serial || glob(text, 0, NULL, &found))
		return true;

	bool is_known = nvl_text_read_file(text, sizeof(text), "%s", found.gl_pathv[0]);

	globfree(&found);
	return !is_known || strstr(text, serial + strlen(SERIAL_MARK));
}

int nvl_drive_attach_known(const struct nvl_controller_opts *opts, const struct nvl_controller_env *env,
			   struct nvl_controller **out, struct nvl_error *err)
{
	struct nvl_controller_opts moved = *opts;
	int rc = attach_at(opts, env, out, err);

	if (!rc || !opts->may_search || may_be_unbound(opts))
		return rc;
	if (!search(opts, env, moved.at.traddr))
		return rc;
	rc = attach_at(&moved, env, out, err);
	if (!rc)
		nvl_warn("controller '%s': the drive that was at %s is now at %s, and is used there",
			 opts->name, opts->at.traddr, moved.at.traddr);
	/* ESTALE would invite the admin to accept the drive at the old address. */
	return rc == -ESTALE ? nvl_fail(err, EAGAIN, "the drive at %s has just changed", moved.at.traddr)
			     : rc;
}
