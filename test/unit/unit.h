/* A test registers itself with CUnit; its file is its suite. */
#pragma once

#include "util/base.h"

#include <CUnit/CUnit.h>

void register_test(const char *file, const char *name, void (*test)(void));

#define TEST(name)                                                                                           \
	static void name(void);                                                                              \
	__attribute__((constructor)) static void register_##name(void)                                       \
	{                                                                                                    \
		register_test(__FILE__, #name, name);                                                        \
	}                                                                                                    \
	static void name(void)

#define CHECK(condition) CU_ASSERT(condition)

/* Ends the test if it fails. */
#define REQUIRE(condition)                                                                                   \
	do {                                                                                                 \
		bool held = (condition);                                                                     \
		CU_assertImplementation(held, __LINE__, #condition, __FILE__, "", CU_FALSE);                 \
		if (!held)                                                                                   \
			return;                                                                              \
	} while (0)

/* The same sequence in every run. */
uint32_t random_below(uint32_t limit);
