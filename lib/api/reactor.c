/* Reactors on the program's threads, and calls that wait for reactors. */
#include "api/vendor.h"

#include "reactor/loop.h"

static int refuse_inside_turn(struct nvl_error *err)
{
	return nvl_fail(
		err, EDEADLK,
		"this call was made inside a reactor's turn, and would wait for that turn to end; make it "
		"outside the callback");
}

int nvl_api_blocking(struct nvl_target *target, int (*work)(void *arg), void *arg, struct nvl_error *err)
{
	if (!target)
		return nvl_fail(err, EINVAL, "target is NULL");
	if (nvl_vendor_barred)
		return nvl_fail(err, EDEADLK,
				"this call was made inside a read-only method, or a disk's open, close or "
				"rescan; make "
				"it from a method that is not read-only");
	return nvl_on_reactor ? refuse_inside_turn(err) : nvl_loops_turn_during(work, arg, err);
}

unsigned nvl_target_reactor_count(const struct nvl_target *target)
{
	return target->reactors.count;
}

struct adoption {
	struct nvl_target *target;
	struct nvl_reactor *reactor;
	struct nvl_error *err;
};

/* This is allowed only before the start, because a uring socket group belongs to the thread that made it. */
static int vacate(void *arg)
{
	struct adoption *adoption = arg;
	struct nvl_reactor *reactor = adoption->reactor;
	int rc = 0;

	nvl_target_begin(adoption->target);
	if (adoption->target->started)
		rc = nvl_fail(adoption->err, EPERM, "a reactor can be adopted only before the target starts");
	else if (reactor->adopted)
		rc = nvl_fail(adoption->err, EBUSY, "reactor %u has been adopted already", reactor->index);
	else
		nvl_reactor_vacate(reactor);
	nvl_target_end(adoption->target);
	return rc;
}

int nvl_target_adopt_reactor(struct nvl_target *target, unsigned index, struct nvl_loop **out,
			     struct nvl_error *err)
{
	if (index >= target->reactors.count)
		return nvl_fail(err, EINVAL, "there is no reactor %u; the last is %u", index,
				target->reactors.count - 1);

	struct adoption adoption = { target, target->reactors.at[index], err };
	struct nvl_loop *loop;
	int rc = nvl_loop_new(adoption.reactor, &loop, err);

	if (rc)
		return rc;
	rc = nvl_api_blocking(target, vacate, &adoption, err);
	if (rc) {
		nvl_loop_delete(loop);
		return rc;
	}
	nvl_loop_enter(loop);
	*out = loop;
	return 0;
}

int nvl_loop_fd(const struct nvl_loop *loop)
{
	return loop->epoll_fd;
}

int nvl_loop_poll(struct nvl_loop *loop, struct nvl_error *err)
{
	if (unlikely(!pthread_equal(loop->thread, pthread_self())))
		return nvl_fail(err, EPERM, "only the thread that adopted a reactor may poll it");
	return unlikely(nvl_on_reactor) ? refuse_inside_turn(err) : (int)nvl_loop_turn(loop);
}

int nvl_loop_free(struct nvl_loop *loop, struct nvl_error *err)
{
	if (!loop)
		return 0;
	if (nvl_load(loop->reactor))
		return nvl_fail(err, EBUSY, "the reactor has not ended; destroy the target first");
	nvl_loop_delete(loop);
	return 0;
}
