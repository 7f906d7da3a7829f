/* The machine: cores, memory and PCI devices. This folder is the only user of DPDK. */
#pragma once

#include "util/cpus.h"

#include <pthread.h>

#define NVL_ANY_NODE (-1)

struct nvl_env_opts {
	bool no_huge, no_pci;
	unsigned mem_size_mib; /* hugepage memory to take at once; 0 takes it as needed */
	const char *huge_dir, *vfio_vf_token;
	const char *iova_mode; /* "pa" allows drives without an IOMMU; "va" or NULL does not */
	const char *pci_allowed, *pci_blocked; /* comma-separated addresses */
	/* For an upgrade, in which hosts are waiting. DPDK sleeps for 0.1 s when it starts, so unless its
	 * heap is wanted, it starts only for the first drive. And the previous program's hugepages may not be
	 * free yet. */
	bool defers_dpdk, had_hugepages;
};

/* DPDK starts only once in a process, so only the memory options of the first call take effect. If the
 * embedding program has already started DPDK, nvlane leaves DPDK's heap, log and lcores alone. */
int nvl_env_init(const struct nvl_env_opts *opts, struct nvl_error *err);
bool nvl_env_has_hugepages(void);
bool nvl_env_owns_dpdk(void);

/* For the rest of lib/env. Call the second after DPDK's heap may have grown. */
bool nvl_env_has_hugepage_heap(void);
void nvl_env_unlink_heap_files(void);
/* Starts DPDK if that has been deferred. It blocks. */
int nvl_env_need_dpdk(struct nvl_error *err);

/* Checks that this process may run on every CPU of `cores`. */
int nvl_env_check_cores(const struct nvl_cores *cores, struct nvl_error *err);
unsigned nvl_env_first_cpu(void);
int nvl_env_node_of_cpu(int cpu);

/* Pins the calling thread to `cpus`. If nvlane started DPDK, it also registers the thread as a DPDK core. */
void nvl_env_enter_core(const cpu_set_t *cpus);
/* Undoes that registration. */
void nvl_env_leave_core(void);

/* Threads started from now on keep off these cores, if there are any others. */
void nvl_env_reserve_cores(const struct nvl_cores *cores);

/* Starts a thread that takes no signals from others. Returns 0 or a negative errno value. */
int nvl_env_start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);
