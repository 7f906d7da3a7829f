/* Fields keep the names and the raw values of the NVMe specification. Longer names are derived figures. */
#include "describe.h"

#include "document.h"
#include "search.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>

struct field {
	const char *name;
	size_t offset, size;
};

/* clang-format off */
#define FIELD(type, name) { #name, offsetof(struct type, name), sizeof(((struct type *)0)->name) }
#define CTRLR(name) FIELD(nvl_id_ctrlr, name)
#define NS(name) FIELD(nvl_id_ns, name)

static const struct field ctrlr_fields[] = {
	CTRLR(vid), CTRLR(ssvid), CTRLR(ieee), CTRLR(cmic), CTRLR(mdts), CTRLR(cntlid), CTRLR(oaes),
	CTRLR(ctratt), CTRLR(cntrltype), CTRLR(oacs), CTRLR(acl), CTRLR(aerl), CTRLR(frmw), CTRLR(lpa),
	CTRLR(elpe), CTRLR(npss), CTRLR(wctemp), CTRLR(cctemp), CTRLR(kas), CTRLR(sqes), CTRLR(cqes),
	CTRLR(maxcmd), CTRLR(nn), CTRLR(oncs), CTRLR(fuses), CTRLR(fna), CTRLR(vwc), CTRLR(awun),
	CTRLR(awupf), CTRLR(sgls), CTRLR(mnan), CTRLR(ioccsz), CTRLR(iorcsz), CTRLR(icdoff), CTRLR(msdbd),
};
static const struct field ns_fields[] = {
	NS(nsze), NS(ncap), NS(nuse), NS(nsfeat), NS(nlbaf), NS(flbas), NS(mc), NS(dpc), NS(dps), NS(nmic),
	NS(rescap), NS(dlfeat), NS(nawun), NS(nawupf), NS(noiob), NS(npwg), NS(npwa), NS(npdg), NS(npda),
	NS(nows), NS(nsattr),
};
/* clang-format on */

static void put_fields(struct json_object *to, const void *data, const struct field *fields, size_t count)
{
	for (const struct field *field = fields; field < fields + count; field++) {
		uint64_t value = 0;

		memcpy(&value, (const char *)data + field->offset, field->size);
		nvl_put_uint(to, field->name, value);
	}
}

static void put_hex(struct json_object *to, const char *key, const uint8_t *bytes, size_t count)
{
	char text[2 * sizeof(struct nvl_uuid) + 1];

	nvl_hex_format(text, bytes, count);
	nvl_put_text(to, key, text);
}

static int put_namespace(struct json_object *to, struct nvl_nvme_ctrlr *ctrlr, const struct nvl_nvme_ns *ns,
			 struct nvl_error *err)
{
	struct nvl_id_ns data;
	int rc = nvl_nvme_read_identify(ctrlr, NVL_CNS_NS, ns->nsid, &data, err);

	nvl_put_uint(to, "nsid", ns->nsid);
	nvl_put_uint(to, "size_bytes", ns->blocks << ns->block_shift);
	nvl_put_uint(to, "block_size", 1U << ns->block_shift);
	nvl_put_bool(to, "read_only", ns->read_only);
	nvl_put_uuid(to, "uuid", &ns->uuid);
	put_hex(to, "nguid", data.nguid, sizeof(data.nguid));
	put_hex(to, "eui64", data.eui64, sizeof(data.eui64));
	put_fields(to, &data, ns_fields, NVL_COUNT(ns_fields));
	return rc;
}

static int put_controller(struct json_object *to, struct nvl_nvme_ctrlr *ctrlr, const struct transport_id *id,
			  struct nvl_error *err)
{
	struct nvl_id_ctrlr data;
	char text[sizeof(data.subnqn) + 1];
	int rc = nvl_nvme_read_identify(ctrlr, NVL_CNS_CTRLR, 0, &data, err);

	put_transport_id(to, id);
	nvl_text_unpad(text, data.subnqn, sizeof(data.subnqn));
	nvl_put_text(to, "subnqn", text);
	nvl_put_text(to, "model_number", ctrlr->id.model);
	nvl_put_text(to, "serial_number", ctrlr->id.serial);
	nvl_put_text(to, "firmware_revision", ctrlr->id.firmware);
	snprintf(text, sizeof(text), "%u.%u.%u", ctrlr->version >> 16, ctrlr->version >> 8 & 0xff,
		 ctrlr->version & 0xff);
	nvl_put_text(to, "nvme_version", text);
	nvl_put_uint(to, "max_queue_entries", NVL_CAP_MAX_ENTRIES(ctrlr->cap));
	put_fields(to, &data, ctrlr_fields, NVL_COUNT(ctrlr_fields));

	struct json_object *rows = nvl_put_array(to, "namespaces");
	bool found = !id->nsid;

	for (const struct nvl_nvme_ns *ns = ctrlr->id.ns; !rc && ns < ctrlr->id.ns + ctrlr->id.ns_count;
	     ns++) {
		if (id->nsid && id->nsid != ns->nsid)
			continue;
		found = true;
		rc = put_namespace(nvl_put_object(rows, NULL), ctrlr, ns, err);
	}
	return rc || found ? rc : nvl_fail(err, ENODEV, "%s has no namespace %u", ctrlr->address, id->nsid);
}

static void print_members(const char *heading, int indent, struct json_object *object)
{
	printf("%*s%s\n", indent, "", heading);
	json_object_object_foreach(object, key, value) {
		if (json_object_is_type(value, json_type_array))
			continue;
		printf("%*s  %-18s %s", indent, "", key, json_object_get_string(value));
		if (json_object_is_type(value, json_type_int) && json_object_get_uint64(value) > 9)
			printf(" (%#" PRIx64 ")", json_object_get_uint64(value));
		putchar('\n');
	}
}

static void print_controllers(struct json_object *controllers)
{
	for (size_t i = 0; i < json_object_array_length(controllers); i++) {
		struct json_object *controller = json_object_array_get_idx(controllers, i);
		struct json_object *namespaces = json_object_object_get(controller, "namespaces");

		print_members("Controller", 0, controller);
		for (size_t n = 0; namespaces && n < json_object_array_length(namespaces); n++)
			print_members("Namespace", 2, json_object_array_get_idx(namespaces, n));
	}
}

int show_identify_data(struct host *host, struct nvl_error *err)
{
	struct json_object *document = json_object_new_object(),
			   *rows = nvl_put_array(document, "controllers");
	struct id_list ids = { 0 };
	int rc = rows ? search_controllers(host, &ids, err) : nvl_fail_no_memory(err);

	for (unsigned i = 0; !rc && i < ids.count; i++) {
		struct nvl_nvme_ctrlr *ctrlr;

		rc = host_open_admin(host, &ids.at[i], &ctrlr, err);
		if (rc)
			break;
		rc = put_controller(nvl_put_object(rows, NULL), ctrlr, &ids.at[i], err);
		nvl_nvme_detach(ctrlr);
	}
	if (!rc && host->options->json)
		print_json(json_object_get(document));
	else if (!rc)
		print_controllers(rows);
	json_object_put(document);
	free(ids.at);
	return rc;
}
