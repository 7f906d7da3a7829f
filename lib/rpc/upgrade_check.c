/* Asking the new program, in a child, whether it can take over.
 *
 * Its standard input is a record with the configuration and the versions of the formats in use. It answers
 * with a line that begins with ANSWER. A running target may have objects that a check of its configuration
 * finds fault with, so the answer has the number of mistakes, and only additional ones count. */
#include "rpc/upgrade.h"

#include "lvol/format.h"
#include "raid/format.h"
#include "rpc/config_file.h"
#include "util/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define ANSWER "nvlane can take over: "
#define OUTPUT_MAX (16 * KIB)

static bool has_stores(const struct nvl_target *target)
{
	return !nvl_list_empty(&target->stores);
}

static bool has_arrays(const struct nvl_target *target)
{
	nvl_list_for_each(bdev, &target->bdevs, struct nvl_bdev, link)
		if (nvl_bdev_is_raid(bdev))
			return true;
	return false;
}

/* What is stored on disks. The state file's version is in the configuration's text. */
static const struct format {
	const char *name;
	unsigned version; /* the newest that this program reads and writes */
	bool (*is_in_use)(const struct nvl_target *target);
} formats[] = {
	{ "volume store", LV_VERSION, has_stores },
	{ "array", RD_VERSION, has_arrays },
};

struct mistakes {
	unsigned count;
	struct nvl_error first;
};

static void count_mistake(void *context, const char *line)
{
	struct mistakes *mistakes = context;

	if (!mistakes->count++)
		nvl_error_set(&mistakes->first, EINVAL, "%s", line);
}

static int find_mistakes(const char *state, struct mistakes *mistakes, struct nvl_error *err)
{
	struct nvl_config_file *file = nvl_config_file_new("the configuration", strdup(state), strlen(state));
	struct nvl_config *draft = nvl_config_new_draft(NULL);
	int rc = file && draft ? 0 : nvl_fail_no_memory(err);

	*mistakes = (struct mistakes){ 0 };
	if (!rc) {
		file->form = NVL_STATE_FILE;
		rc = nvl_config_file_check(file, draft, count_mistake, mistakes, err);
	}
	/* Without entries, the text itself could not be read. */
	if (rc == -EINVAL && mistakes->count && file->count)
		rc = 0;
	else if (rc && mistakes->count)
		*err = mistakes->first;
	nvl_config_free(draft);
	nvl_config_file_free(file);
	return rc;
}

static int check_format(struct nvl_reader saved, struct nvl_error *err)
{
	const char *name = nvl_saved_text(saved, "name", SIZE_MAX);
	uint64_t version = nvl_saved_uint(saved, "version", UINT64_MAX);

	for (const struct format *format = formats; format < formats + NVL_COUNT(formats); format++)
		if (!strcmp(format->name, name) && version <= format->version)
			return 0;
	return nvl_fail(err, ENOTSUP, "nvlane " NVL_VERSION " cannot read a %.60s of version %" PRIu64, name,
			version);
}

static int answer(struct nvl_reader question, struct nvl_error *err)
{
	struct mistakes mistakes;
	char line[sizeof(mistakes.first.message) + 128];
	int rc = 0;

	nvl_for_each_saved(format, question, "formats")
		rc = rc ?: check_format(format, err);
	rc = rc ?: find_mistakes(nvl_saved_text(question, "state", SIZE_MAX), &mistakes, err);
	if (rc)
		return rc;

	int len = snprintf(line, sizeof(line), "\n" ANSWER NVL_VERSION " %u %s\n", mistakes.count,
			   mistakes.first.message);

	return write(STDOUT_FILENO, line, (size_t)len) == len ? 0
							      : nvl_fail(err, EIO, "cannot write the answer");
}

int nvl_upgrade_answer_check(struct nvl_error *err)
{
	struct nvl_record *record;
	int rc = nvl_handover_open(dup(STDIN_FILENO), &record, err);

	if (rc)
		return rc;
	nvl_log_set_level(NVL_LOG_ERROR);
	nvl_log_set_flag("all", false, NULL);
	rc = answer(nvl_handover_root(record), err);
	nvl_handover_close(record);
	return rc;
}

static void write_question(const struct nvl_target *target, const char *state, struct nvl_writer *writer)
{
	nvl_save_text(writer, "state", state);
	nvl_save_list(writer, "formats");
	for (const struct format *format = formats; format < formats + NVL_COUNT(formats); format++) {
		if (!format->is_in_use(target))
			continue;
		nvl_save_object(writer, NULL);
		nvl_save_text(writer, "name", format->name);
		nvl_save_uint(writer, "version", format->version);
		nvl_save_end(writer);
	}
	nvl_save_end(writer);
}

/* Adds the program's own words to the message. Lines of its log, which begin with a time, are left out. */
static void quote(char *output, struct nvl_error *err)
{
	char escaped[600], *rest = NULL;
	const char *line = strtok_r(output, "\n", &rest);

	while (line && *line == '[')
		line = strtok_r(NULL, "\n", &rest);
	if (!line)
		return;

	struct nvl_error cause = *err;

	nvl_text_escape(escaped, sizeof(escaped), line);
	nvl_error_set(err, cause.code, "%.400s: %s", cause.message, escaped);
}

static int read_answer(const struct nvl_program *program, char *output, const char *state,
		       char version[NVL_VERSION_SIZE], struct nvl_error *err)
{
	char *at = strstr(output, "\n" ANSWER);
	struct mistakes known = { 0 };

	if (!at)
		return nvl_fail(err, ENOEXEC, "%s is not nvlane: it gives no answer to " NVL_CHECK_FLAG,
				program->path);
	at += strlen("\n" ANSWER);

	size_t len = strcspn(at, " \n");
	unsigned long count = strtoul(at + len, &at, 10);

	nvl_text_copy(version, NVL_MIN(len + 1, NVL_VERSION_SIZE), strstr(output, ANSWER) + strlen(ANSWER));
	if (count && find_mistakes(state, &known, err))
		return -err->code;
	if (count <= known.count)
		return 0;
	nvl_error_set(err, ENOEXEC, "%s does not accept the configuration", program->path);
	quote(at + strspn(at, " "), err);
	return -ENOEXEC;
}

static int ask(const struct nvl_program *program, const struct nvl_process *process, int question_fd,
	       const char *state, char version[NVL_VERSION_SIZE], struct nvl_error *err)
{
	char output[OUTPUT_MAX];
	int rc = nvl_program_try(program, process, question_fd, output, sizeof(output), err);

	if (rc)
		quote(output, err);
	return rc ?: read_answer(program, output, state, version, err);
}

int nvl_upgrade_ask_program(struct nvl_rpc *rpc, const struct nvl_program *program, const char *state,
			    char version[NVL_VERSION_SIZE], struct nvl_error *err)
{
	struct nvl_writer *writer;
	int rc = nvl_writer_new(&writer, err);

	if (rc)
		return rc;
	write_question(rpc->target, state, writer);

	int fd = nvl_writer_finish(writer, err);

	rc = fd < 0 ? fd
		    : nvl_unlocked(rpc->target,
				   ask(program, &rpc->upgrader->process, fd, state, version, err));
	nvl_writer_free(writer);
	return rc;
}
