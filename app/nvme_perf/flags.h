/* A flag is one table row. Its parsing, its range and its help follow from the row. */
#pragma once

#include "options.h"

enum flag_kind {
	FLAG_HEADING,
	FLAG_SWITCH, /* bool */
	FLAG_COUNT,  /* uint64_t */
	FLAG_REAL,   /* double */
	FLAG_TEXT,   /* const char * */
	FLAG_CUSTOM,
	FLAG_IGNORED, /* for these two, `help` is the reason */
	FLAG_REFUSED,
};

struct flag {
	char letter;
	const char *name, *value, *help; /* `value` names its argument, if it has one */
	enum flag_kind kind;
	size_t offset;
	double min, max;
	int (*take)(const char *text, struct options *options, struct nvl_error *err);
	bool only_tcp, only_remote;
};

#define FLAGS_MAX 100
extern const struct flag flags[];
extern const unsigned flag_count;
