#include "describe.h"

#include "document.h"
#include "search.h"

#include <stdio.h>
#include <stdlib.h>

static const char *name_of(uint8_t code, const char *const *names, size_t count)
{
	return code < count && names[code] ? names[code] : "unknown";
}
#define NAME_OF(code, names) name_of((code), (names), NVL_COUNT(names))

static void put_entry(struct json_object *rows, const struct nvl_discovery_entry *entry)
{
	static const char *const transports[] = { NULL, "RDMA", "FC", "TCP" };
	static const char *const families[] = { NULL, "IPv4", "IPv6", "IB", "FC" };
	static const char *const subtypes[] = { NULL, "referral", "NVMe", "discovery" };
	struct json_object *row = nvl_put_object(rows, NULL);

	nvl_put_text(row, "trtype", NAME_OF(entry->trtype, transports));
	nvl_put_text(row, "adrfam", NAME_OF(entry->adrfam, families));
	nvl_put_text(row, "traddr", entry->traddr);
	nvl_put_text(row, "trsvcid", entry->trsvcid);
	nvl_put_text(row, "subnqn", entry->subnqn);
	nvl_put_text(row, "subtype", NAME_OF(entry->subtype, subtypes));
	nvl_put_uint(row, "portid", entry->portid);
	nvl_put_bool(row, "tls", entry->trtype == NVL_WIRE_TRTYPE_TCP && entry->tsas[0]);
}

static int put_remote(struct json_object *rows, struct host *host, const struct transport_id *id,
		      struct nvl_error *err)
{
	struct nvl_discovery_entry *entries;
	size_t count;
	int rc = nvl_nvme_discover(&id->at, &host->nvme_opts, &host->sockets, &entries, &count, err);

	if (rc)
		return rc;
	for (size_t i = 0; i < count; i++)
		if (entries[i].subtype != NVL_SUBTYPE_THIS_DISCOVERY)
			put_entry(rows, &entries[i]);
	free(entries);
	return 0;
}

static int put_local(struct json_object *rows, struct host *host, const struct transport_id *id,
		     struct nvl_error *err)
{
	struct id_list drives = { 0 };
	int rc = search_local_drives(host->options, id, &drives, err);

	for (unsigned i = 0; i < drives.count; i++)
		put_transport_id(nvl_put_object(rows, NULL), &drives.at[i]);
	free(drives.at);
	return rc;
}

/* Each line is a value for -r. */
static void print_rows(struct json_object *rows)
{
	static const char *const keys[] = { "trtype", "adrfam", "traddr", "trsvcid", "subnqn" };

	if (!json_object_array_length(rows))
		fputs("nvme_perf: nothing was found; a target lists only what this hostnqn may use, and "
		      "local drives must be bound to vfio-pci\n",
		      stderr);
	for (size_t i = 0; i < json_object_array_length(rows); i++) {
		struct json_object *row = json_object_array_get_idx(rows, i), *value;

		for (size_t key = 0; key < NVL_COUNT(keys); key++)
			if (json_object_object_get_ex(row, keys[key], &value))
				printf("%s%s:%s", key ? " " : "", keys[key], json_object_get_string(value));
		putchar('\n');
	}
}

int show_subsystems(struct host *host, struct nvl_error *err)
{
	const struct options *options = host->options;
	struct json_object *document = json_object_new_object(),
			   *rows = nvl_put_array(document, "subsystems");
	int rc = rows ? 0 : nvl_fail_no_memory(err);

	for (const struct transport_id *id = options->ids; !rc && id < options->ids + options->id_count; id++)
		rc = id->is_remote ? put_remote(rows, host, id, err) : put_local(rows, host, id, err);
	if (!rc && options->json)
		print_json(json_object_get(document));
	else if (!rc)
		print_rows(rows);
	json_object_put(document);
	return rc;
}
