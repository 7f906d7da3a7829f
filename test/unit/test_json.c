#include "unit.h"

#include "jsonrpc/text.h"

static const char sample[] =
	"\xef\xbb\xbf// a } comment\r\n{\"a\": \"}\\\"{\",\r\n /* ] */ \"list\": [1,\n {\"k\": true}]}";

/* The line of the fault, if the message has `word`; otherwise 0. */
static unsigned fault_line(const char *text, const char *word)
{
	struct nvl_error err = { 0 };
	size_t at;

	json_object_put(nvl_json_parse(text, strlen(text), &at, &err));
	return at != NVL_JSON_NOWHERE && strstr(err.message, word) ? nvl_json_line_of(text, at) : 0;
}

TEST(a_value_ends_at_its_last_byte_however_it_arrives)
{
	struct nvl_json_framer framer = { 0 };

	for (size_t len = 0; len < strlen(sample); len++)
		REQUIRE(!nvl_json_frame(&framer, sample, len));
	CHECK(nvl_json_frame(&framer, sample, strlen(sample)) == strlen(sample));
}

TEST(values_are_found_again_by_their_path)
{
	size_t len = strlen(sample), list = nvl_json_member_at(sample, len, 0, "list");
	size_t second = nvl_json_element_at(sample, len, list, 1);

	CHECK(!fault_line(sample, ""));
	CHECK(nvl_json_line_of(sample, list) == 3 && nvl_json_line_of(sample, second) == 4);
	CHECK(!strncmp(sample + nvl_json_member_at(sample, len, second, "k"), "true", 4));
	CHECK(nvl_json_member_at(sample, len, 0, "k") == NVL_JSON_NOWHERE);
}

TEST(faults_are_named_with_their_line)
{
	CHECK(fault_line("{\"a\": 1,\n\"a\": 2}", "duplicate key \"a\"") == 2);
	CHECK(fault_line("{\"a\": [1,\n2,\n]}", "at ']}': unexpected character") == 3);
	CHECK(fault_line("{\n\xe2\x80\x9c"
			 "a\xe2\x80\x9d: 1}",
			 "\xe2\x80\x9d: 1}': quoted object property name expected") == 2);
	CHECK(fault_line("{\n\"a\xe2\x80\x9d: \"b\"}", "a\xe2\x80\x9d: ") == 2);
	CHECK(fault_line("{\n\n'a': 1}", "'a': 1") == 3);
	CHECK(fault_line("{\"a\": 1\n\"b\": 2}", "not valid JSON") == 2);
	CHECK(fault_line("{\"a\": 184467440737095516160}", "too large") == 1);
	CHECK(fault_line("{\"a\": 18446744073709551616}", "too large") == 1);
	CHECK(fault_line("{}\n{}", "unexpected character") == 2);
	CHECK(fault_line("{\"a\":\n[", "end of data") == 2);
	CHECK(fault_line("", "end of data") == 1);
}
