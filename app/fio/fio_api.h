/* What the engine takes from fio. */
#pragma once

#include <config-host.h>

#include <fio.h>
#include <optgroup.h>
#include <smalloc.h>

/* LD_PRELOAD also reaches taskset, sudo and the shell of exec_prerun, which have none of these. */
#pragma weak __fio_option_is_set
#pragma weak add_file
#pragma weak fio_cpus_split
#pragma weak fio_gettime
#pragma weak io_u_log_error
#pragma weak io_u_mark_submit
#pragma weak io_u_queued
#pragma weak log_err
#pragma weak register_ioengine
#pragma weak segments
#pragma weak sfree
#pragma weak smalloc_strdup
#pragma weak thread_number

#define ENGINE_NAME "spdk_bdev"

extern struct ioengine_ops ioengine;
