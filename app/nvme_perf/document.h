/* Output that is built as JSON. */
#pragma once

#include "jsonrpc/build.h"
#include "values.h"

/* With a fixed number of decimals. */
void put_real(struct json_object *to, const char *key, double number, int decimals);
void put_transport_id(struct json_object *to, const struct transport_id *id);

/* Prints it and releases it. */
void print_json(struct json_object *document);
