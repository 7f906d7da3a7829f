#include "document.h"

#include <stdio.h>

void put_real(struct json_object *to, const char *key, double number, int decimals)
{
	char text[64];

	snprintf(text, sizeof(text), "%.*f", decimals, number);
	nvl_put(to, key, json_object_new_double_s(number, text));
}

void put_transport_id(struct json_object *to, const struct transport_id *id)
{
	nvl_put_text(to, "trtype", trtype_of(id));
	nvl_put_text(to, "traddr", id->at.traddr);
	if (!id->is_remote)
		return;
	nvl_put_text(to, "trsvcid", id->at.trsvcid);
	nvl_put_text(to, "subnqn", id->at.subnqn);
}

void print_json(struct json_object *document)
{
	puts(json_object_to_json_string_ext(document, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED |
							      JSON_C_TO_STRING_NOSLASHESCAPE));
	json_object_put(document);
}
