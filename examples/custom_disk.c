/* A target with two kinds of disk and an RPC method of its own.
 *
 *   cc custom_disk.c $(pkg-config --cflags --libs nvlane) -o custom_disk
 *   ./custom_disk /var/tmp/spdk.sock state.json &
 *   nvlane-rpc bdev_heap_create Heap0 --mib 64
 *   nvlane-rpc bdev_slice_create Slice0 --base-bdev-name Heap0 --first-block 2048 --blocks 8192
 *   nvlane-rpc heap_get_writes --name Heap0
 */
#include <nvlane/disk.h>

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A back end: blocks on the heap. The library makes zeroing of its writes. */
struct heap {
	pthread_mutex_t lock; /* several reactors may submit at once */
	uint64_t writes;
	char bytes[];
};

static int heap_open(void *context, const struct nvl_args *args, struct nvl_disk_info *info,
		     struct nvl_error *err)
{
	size_t size = nvl_arg_uint(args, "mib") << 20;
	struct heap *heap = calloc(1, sizeof(*heap) + size);

	(void)context;
	if (!heap)
		return nvl_set_error(err, ENOMEM, "no memory for %zu bytes; ask for less", size);
	pthread_mutex_init(&heap->lock, NULL);
	info->state = heap;
	info->block_size = 512;
	info->blocks = size / 512;
	return 0;
}

static void heap_submit(void *state, struct nvl_io *io)
{
	struct heap *heap = state;

	pthread_mutex_lock(&heap->lock);
	if (io->op == NVL_DISK_READ) {
		memcpy(io->data, heap->bytes + io->offset, io->len);
	} else {
		memcpy(heap->bytes + io->offset, io->data, io->len);
		heap->writes++;
	}
	pthread_mutex_unlock(&heap->lock);
	nvl_io_complete(io, 0);
}

static int free_state(void *state)
{
	free(state);
	return 0;
}

static const struct nvl_arg_spec heap_args[] = {
	{ .name = "mib", .type = NVL_ARG_UINT, .help = "Size", .min = 1, .max = 4096, .default_number = 16 },
	{ 0 },
};

static const struct nvl_disk_kind heap_kind = {
	.size = sizeof(heap_kind),
	.name = "heap",
	.help = "Create a disk on the heap",
	.args = heap_args,
	.open = heap_open,
	.close = free_state,
	.submit = heap_submit,
};

/* A disk that stacks: a range of the disk below. Its state is the range's offset. */
static int slice_open(void *context, const struct nvl_args *args, struct nvl_disk_info *info,
		      struct nvl_error *err)
{
	uint64_t first = nvl_arg_uint(args, "first_block"), blocks = nvl_arg_uint(args, "blocks"), *offset;

	(void)context;
	if (first + blocks > info->blocks)
		return nvl_set_error(err, EINVAL, "the slice ends beyond '%s'",
				     nvl_arg_text(args, "base_bdev_name"));
	offset = malloc(sizeof(*offset));
	if (!offset)
		return -ENOMEM;
	*offset = first * info->block_size;
	info->state = offset;
	info->blocks = blocks;
	/* Hosts must not take one slice for another. */
	snprintf(info->identity, sizeof(info->identity), "at %llu", (unsigned long long)*offset);
	info->can_fua = info->can_zero = info->can_unmap = true;
	return 0;
}

static void slice_submit(void *state, struct nvl_io *io)
{
	int rc = nvl_io_submit_below(io, io->op, *(uint64_t *)state + io->offset, io->len, io->data, NULL,
				     NULL);

	if (rc)
		nvl_io_complete(io, rc);
}

static const struct nvl_arg_spec slice_args[] = {
	{ .name = "first_block", .type = NVL_ARG_UINT, .help = "Where it begins on the disk below" },
	{ .name = "blocks", .type = NVL_ARG_UINT, .help = "Size", .required = true, .min = 1 },
	{ 0 },
};

static const struct nvl_disk_kind slice_kind = {
	.size = sizeof(slice_kind),
	.name = "slice",
	.help = "Make a disk of a part of another",
	.args = slice_args,
	.stacks = true,
	.open = slice_open,
	.close = free_state,
	.submit = slice_submit,
};

/* A method. */
static int get_writes(void *context, struct nvl_target *target, const struct nvl_args *args,
		      struct nvl_reply *reply, struct nvl_error *err)
{
	void *state;
	int rc = nvl_arg_disk(args, "name", "heap", &state, err);

	(void)context, (void)target;
	if (rc)
		return rc;

	struct heap *heap = state;

	pthread_mutex_lock(&heap->lock);
	nvl_reply_uint(reply, "writes", heap->writes);
	pthread_mutex_unlock(&heap->lock);
	return 0;
}

static const struct nvl_arg_spec get_writes_args[] = {
	{ .name = "name", .type = NVL_ARG_TEXT, .help = "The disk", .required = true },
	{ 0 },
};

static const struct nvl_method_spec get_writes_method = {
	.size = sizeof(get_writes_method),
	.name = "heap_get_writes",
	.help = "Count a heap disk's writes",
	.args = get_writes_args,
	.run = get_writes,
	.read_only = true,
};

int main(int argc, char **argv)
{
	struct nvl_target_opts opts = { .size = sizeof(opts), .rpc_socket = argv[1] };
	struct nvl_target *target = NULL;
	struct nvl_error err;
	sigset_t stop;
	bool found;

	if (argc != 3)
		return fputs("usage: custom_disk RPC_SOCKET STATE_FILE\n", stderr), 2;
	sigemptyset(&stop);
	sigaddset(&stop, SIGINT);
	sigaddset(&stop, SIGTERM);
	pthread_sigmask(SIG_BLOCK, &stop, NULL);

	bool failed = nvl_register_disk_kind(&heap_kind, &err) || nvl_register_disk_kind(&slice_kind, &err) ||
		      nvl_register_method(&get_writes_method, &err) ||
		      nvl_target_create(&opts, &target, &err) ||
		      nvl_target_use_state_file(target, argv[2], &found, &err) ||
		      nvl_target_start(target, &err) || nvl_target_serve_rpc(target, &err);

	if (!failed)
		sigwait(&stop, &(int){ 0 });
	if (target && nvl_target_destroy(target, failed ? NULL : &err))
		failed = true;
	if (failed)
		fprintf(stderr, "custom_disk: %s\n", err.message);
	return failed;
}
