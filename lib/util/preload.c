#include "util/preload.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/lib-names.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *stack_file;

static Dl_info provider_of(void *scope, const char *symbol)
{
	void *address = dlsym(scope, symbol);
	Dl_info info;

	return address && dladdr(address, &info) ? info : (Dl_info){ 0 };
}

/* Asking the kernel about a socket would not do, because some stacks keep an idle one of the kernel's behind
 * each of their own. A sanitizer replaces these calls too, but passes them on. */
static void find_stack(void)
{
	void *libc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);

	if (!libc)
		return;

	Dl_info opener = provider_of(RTLD_DEFAULT, "socket");

	if (opener.dli_fbase == provider_of(RTLD_DEFAULT, "recv").dli_fbase &&
	    opener.dli_fbase != provider_of(libc, "socket").dli_fbase &&
	    opener.dli_fbase != provider_of(RTLD_DEFAULT, "__sanitizer_print_stack_trace").dli_fbase)
		stack_file = opener.dli_fname;
	dlclose(libc);
}

const char *nvl_preloaded_stack(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, find_stack);
	return stack_file;
}

/* A stack that reserves no numbers from the kernel tells its sockets by their range. If a disk's descriptor
 * fell into that range, closing the disk would close a host's connection, or worse. */
int nvl_check_preloaded_stack(struct nvl_error *err)
{
	int fd = nvl_preloaded_stack() ? socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
	struct rlimit limit;

	if (fd < 0)
		return 0;

	bool is_reserved = syscall(SYS_fcntl, fd, F_GETFD) >= 0;

	close(fd);
	if (is_reserved || getrlimit(RLIMIT_NOFILE, &limit) || (rlim_t)fd >= limit.rlim_max)
		return 0;
	return nvl_fail(err, EINVAL,
			"%s numbers its sockets from %d, but the kernel's descriptors go up to %llu; for VPP "
			"set LDP_SID_BIT=30, or else lower ulimit -Hn",
			stack_file, fd, (unsigned long long)limit.rlim_max);
}
