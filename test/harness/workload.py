"""Seeded I/O that is checked against a model of the disk."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

from . import nvme
from .nvme import Status
from .util import KIB, wait_until


class Model:
    """What a zeroed range of a namespace must hold after the commands that run_batch() has sent."""

    LANES = 8  # Commands of one batch stay in separate lanes: NVMe does not order overlapping ones.
    discards = True  # False for a disk whose discarded blocks need not read as zeros

    def __init__(self, seed, size, nsid=1, block_size=512, start=0, keeps_data=True, largest=128 * KIB):
        self.rng = random.Random(seed)
        self.image = bytearray(size)
        self.nsid, self.block_size, self.keeps_data = nsid, block_size, keeps_data
        self.first_lba = start // block_size
        self.lane_blocks = size // block_size // self.LANES
        self.most_blocks = min(largest // block_size, self.lane_blocks)

    def _choose(self, lane):
        """A command, with the status and the data that it must give."""
        rng, size = self.rng, self.block_size
        blocks = rng.randint(1, rng.choice((1, min(16, self.most_blocks), self.most_blocks)))
        first = lane * self.lane_blocks + rng.randint(0, self.lane_blocks - blocks)
        lba, span = self.first_lba + first, slice(first * size, (first + blocks) * size)
        held = bytes(self.image[span])
        kind = rng.choice(("read",) * 4 + ("write",) * 5 + ("same", "differs", "zero", "discard", "flush"))

        if kind == "read":
            return nvme.read(lba, blocks, self.nsid, size), Status.SUCCESS, held
        if kind == "same":
            return nvme.compare(lba, held, self.nsid, size), Status.SUCCESS, b""
        if kind == "differs":
            other = bytearray(held)
            other[rng.randrange(len(other))] ^= 1
            return nvme.compare(lba, bytes(other), self.nsid, size), Status.COMPARE_FAILURE, b""
        if kind == "flush":
            return nvme.flush(self.nsid), Status.SUCCESS, b""

        data = rng.randbytes(len(held)) if kind == "write" else bytes(len(held))
        if self.keeps_data:
            self.image[span] = data
        if kind == "write":
            command = nvme.write(lba, data, self.nsid, size, fua=rng.random() < 0.1)
        elif kind == "zero" or not self.discards:
            command = nvme.write_zeroes(lba, blocks, self.nsid, deallocate=rng.random() < 0.5)
        else:
            command = nvme.dataset_management([(lba, blocks)], self.nsid)
        return command, Status.SUCCESS, b""

    def run_batch(self, *queues):
        """One random command per lane, all in flight at once, each on a random queue."""
        sent = []
        for lane in range(self.LANES):
            command, status, data = self._choose(lane)
            queue = self.rng.choice(queues)
            sent.append((queue, queue.submit(command), status, data))
        for queue, request, status, data in sent:
            what = f"opcode {request.command.opcode:#x} with dwords {request.command.dwords}"
            assert queue.wait(request).status == status, f"{what}: status {request.status:#x}"
            if request.data != data:
                raise AssertionError(f"{what}: wrong data")

    def verify(self, queue):
        size = self.block_size
        for first in range(0, len(self.image) // size, self.most_blocks):
            expected = self.image[first * size : (first + self.most_blocks) * size]
            if queue.read(self.first_lba + first, len(expected) // size, self.nsid, size) != expected:
                raise AssertionError(f"wrong data in the blocks from {self.first_lba + first}")


class Load:
    """Runs a model's batches in a thread for the length of a `with` block. Any failure is raised there."""

    def __init__(self, queue, model):
        self.queue, self.model = queue, model
        self.batches = 0
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        self._outcome = None

    def _run(self):
        while not self._stop.is_set():
            self.model.run_batch(self.queue)
            self.batches += 1
        self.model.verify(self.queue)

    def wait_for_progress(self):
        goal = self.batches + 2
        wait_until(lambda: self.batches >= goal or self._outcome.done(), "the load makes progress")
        if self._outcome.done():
            self._outcome.result()

    def __enter__(self):
        self._outcome = self._pool.submit(self._run)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        self._outcome.result()
