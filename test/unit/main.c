#include "unit.h"

#include <CUnit/Basic.h>

void register_test(const char *file, const char *name, void (*test)(void))
{
	if (!CU_registry_initialized())
		CU_initialize_registry();

	CU_pSuite suite = CU_get_suite(file);

	CU_add_test(suite ? suite : CU_add_suite(file, NULL, NULL), name, test);
}

uint32_t random_below(uint32_t limit)
{
	static uint64_t state = 1;

	state = state * 6364136223846793005ULL + 1442695040888963407ULL;
	return (uint32_t)(state >> 32) % limit;
}

int main(void)
{
	CU_basic_set_mode(CU_BRM_NORMAL);
	CU_basic_run_tests();

	bool passed = CU_get_number_of_tests_run() && !CU_get_number_of_failures();

	CU_cleanup_registry();
	return !passed;
}
