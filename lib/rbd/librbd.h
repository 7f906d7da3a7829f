/* librbd and librados are loaded at their first use. Linking them would double the memory of every target. */
#pragma once

#include "util/error.h"

#include <rbd/librbd.h>

/* Ceph gives this error to a client that is on its blocklist. */
#define NVL_RBD_FENCED (-ESHUTDOWN)

/* clang-format off */
#define NVL_CEPH_FUNCTIONS(X) \
	X(rados_aio_create_completion2) X(rados_aio_flush) X(rados_aio_get_return_value) \
	X(rados_aio_release) X(rados_aio_write_op_operate) X(rados_blocklist_add) X(rados_buffer_free) \
	X(rados_cluster_fsid) X(rados_conf_get) X(rados_conf_read_file) X(rados_conf_set) X(rados_connect) \
	X(rados_create) X(rados_create_write_op) X(rados_get_last_version) X(rados_getaddrs) \
	X(rados_getxattrs) X(rados_getxattrs_end) X(rados_getxattrs_next) X(rados_ioctx_create) \
	X(rados_ioctx_create2) X(rados_ioctx_destroy) X(rados_ioctx_get_id) X(rados_notify2) \
	X(rados_notify_ack) X(rados_release_write_op) X(rados_rmxattr) X(rados_setxattr) X(rados_shutdown) \
	X(rados_unwatch2) X(rados_wait_for_latest_osdmap) X(rados_watch3) X(rados_watch_flush) \
	X(rados_write_op_assert_exists) X(rados_write_op_cmpext) X(rados_write_op_write) \
	X(rados_write_op_assert_version) X(rados_write_op_operate) X(rados_write_op_remove) \
	X(rbd_aio_compare_and_write) X(rbd_aio_create_completion) X(rbd_aio_discard) \
	X(rbd_aio_get_return_value) X(rbd_aio_read) X(rbd_aio_release) X(rbd_aio_write) \
	X(rbd_aio_write_zeroes) X(rbd_close) X(rbd_config_image_list) X(rbd_config_image_list_cleanup) \
	X(rbd_get_block_name_prefix) X(rbd_get_data_pool_id) X(rbd_get_features) X(rbd_get_id) \
	X(rbd_get_size) X(rbd_get_stripe_count) X(rbd_get_stripe_unit) X(rbd_open) X(rbd_open_by_id) \
	X(rbd_open_by_id_read_only) X(rbd_open_read_only) X(rbd_resize2) X(rbd_stat) X(rbd_update_unwatch) \
	X(rbd_update_watch) X(rbd_quiesce_complete) X(rbd_quiesce_unwatch) X(rbd_quiesce_watch) \
	X(rados_exec) X(rados_watch_check)
/* clang-format on */

#define NVL_CEPH_POINTER(function) __typeof__(function) *(function);

extern struct nvl_ceph {
	NVL_CEPH_FUNCTIONS(NVL_CEPH_POINTER)
} nvl_ceph;

/* Fills in nvl_ceph, which then stays valid for the life of the process. Several threads may call this at
 * once. After a failure, the next call tries again. */
int nvl_ceph_load(struct nvl_error *err);
