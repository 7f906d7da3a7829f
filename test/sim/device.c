#include "device.h"

#include "random.h"
#include "trace.h"

static struct sim_channel *channel_of(struct nvl_bdev_channel *base)
{
	return nvl_container_of(base, struct sim_channel, base);
}

static void take_effect(struct sim_device *device, struct nvl_bdev_io *io)
{
	sim_operation_of(io)->has_effect = true;
	device->kind->take_effect(device, io);
}

static void end(struct sim_device *device, struct nvl_bdev_io *io)
{
	if (device->kind->end)
		device->kind->end(device, io);
}

static void step(struct sim_actor *actor)
{
	struct sim_device *device = nvl_container_of(actor, struct sim_device, actor);

	nvl_list_for_each(operation, &device->pending, struct sim_operation, link) {
		struct nvl_bdev_io *io = sim_io_of(operation);

		if (operation->due <= sim_now && !operation->has_effect) {
			take_effect(device, io);
			operation->due = sim_now + (sim_one_in(2) ? 0 : device->kind->draw_delay(device));
		}
		if (operation->due > sim_now) {
			sim_wake_by(actor, operation->due);
			continue;
		}
		nvl_list_remove(&operation->link);
		end(device, io);
		if (device->completion == SIM_BY_POLLING)
			nvl_list_append(&channel_of(io->channel)->finished, &operation->link);
		else
			nvl_bdev_complete_from_afar(io);
	}
}

static enum nvl_progress reap(struct nvl_poller *poller)
{
	struct sim_channel *channel = nvl_container_of(poller, struct sim_channel, base.poller);

	if (nvl_list_empty(&channel->finished))
		return channel->base.in_flight ? NVL_WAITING : NVL_IDLE;
	nvl_list_drain(operation, &channel->finished, struct sim_operation, link)
		nvl_bdev_complete(sim_io_of(operation), sim_io_of(operation)->status);
	return NVL_WORKED;
}

void sim_device_start(struct sim_device *device, const struct sim_device_kind *kind,
		      enum sim_completion completion)
{
	device->kind = kind;
	device->completion = completion;
	nvl_list_init(&device->pending);
	sim_actor_start(&device->actor, step);
}

void sim_device_open_channel(struct nvl_bdev_channel *base)
{
	nvl_list_init(&channel_of(base)->finished);
	base->poller.poll = reap;
}

void sim_device_check_request(const struct nvl_bdev_io *io, uint64_t blocks)
{
	const struct nvl_bdev *bdev = io->channel->bdev;

	sim_require(io->offset % bdev->block_size == 0 && io->len % bdev->block_size == 0 &&
			    io->offset + io->len <= blocks * bdev->block_size,
		    "the disk is asked for bytes that are not its blocks");
	sim_require(io->op > NVL_BDEV_WRITE || (uintptr_t)io->data % bdev->alignment == 0,
		    "the disk is given a buffer that is not aligned");
}

bool sim_device_submit(struct sim_device *device, struct nvl_bdev_io *io, uint64_t stuck_until)
{
	struct sim_operation *operation = sim_operation_of(io);

	*operation =
		(struct sim_operation){ .due = NVL_MAX(sim_now, stuck_until), .submitted_at = sim_moment() };
	if (device->completion == SIM_AT_ONCE && operation->due == sim_now && !sim_one_in(4)) {
		take_effect(device, io);
		end(device, io);
		nvl_bdev_complete(io, io->status);
		return false;
	}
	operation->due += device->kind->draw_delay(device);
	nvl_list_append(&device->pending, &operation->link);
	sim_wake_by(&device->actor, operation->due);
	if (device->completion == SIM_BY_POLLING)
		nvl_poller_start(io->channel->reactor, &io->channel->poller);
	return true;
}
