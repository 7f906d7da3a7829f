"""Shares a machine's CPUs between the roles that it plays."""

from __future__ import annotations

from itertools import zip_longest

Core = list[int]  # its hardware threads


def physical_cores(cpus: list[int], siblings: dict[int, str]) -> list[Core]:
    cores: dict[str, Core] = {}
    for cpu in cpus:
        cores.setdefault(siblings.get(cpu, str(cpu)), []).append(cpu)
    return list(cores.values())


def _first_threads_first(cores: list[Core]) -> list[int]:
    return [cpu for threads in zip_longest(*cores) for cpu in threads if cpu is not None]


def share(cores: list[Core], roles: int) -> list[list[int]]:
    """Equal parts. A core is split only if there are too few, and a CPU is used twice only after that."""
    if len(cores) < roles:
        cores = [[cpu] for cpu in _first_threads_first(cores)]
    if len(cores) < roles:
        # The first role is the target's, and keeps a CPU to itself if it can.
        rest = cores[1:] or cores
        return [cores[0], *(rest[index % len(rest)] for index in range(roles - 1))]
    bounds = [len(cores) * index // roles for index in range(roles + 1)]
    return [_first_threads_first(cores[bounds[index] : bounds[index + 1]]) for index in range(roles)]
