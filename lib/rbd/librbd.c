#include "rbd/librbd.h"

#include <dlfcn.h>
#include <pthread.h>

#define LIBRARY "librbd.so.1"
#define ROW(function) { #function, &nvl_ceph.function },

struct nvl_ceph nvl_ceph;

static int load_functions(struct nvl_error *err)
{
	static const struct {
		const char *name;
		void *pointer;
	} functions[] = { NVL_CEPH_FUNCTIONS(ROW) };
	void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);

	if (!library)
		return nvl_fail(err, ELIBACC,
				"cannot load Ceph's library (%s); install Debian's package librbd1",
				dlerror() ?: LIBRARY);
	for (size_t i = 0; i < NVL_COUNT(functions); i++) {
		void *found = dlsym(library, functions[i].name);

		if (!found)
			return nvl_fail(err, ELIBBAD,
					LIBRARY " has no %s; install that of Ceph 16.2 or later",
					functions[i].name);
		memcpy(functions[i].pointer, &found, sizeof(found));
	}
	return 0;
}

int nvl_ceph_load(struct nvl_error *err)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static bool is_loaded;

	pthread_mutex_lock(&lock);

	int rc = is_loaded ? 0 : load_functions(err);

	is_loaded = !rc;
	pthread_mutex_unlock(&lock);
	return rc;
}
