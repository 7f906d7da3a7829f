#pragma once

#include "util/base.h"

/* Whether the text is one value by RFC 8259, in UTF-8. json-c would let more through. */
bool is_strict_json(const char *text);
