"""CPU lists, bit masks and rates, as the kernel and tc write them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction

CPU_MAX = 8191
RATE_UNITS = {"Gbit": 10**9, "Mbit": 10**6, "Kbit": 10**3, "bit": 1}


def parse_cpus(text: str) -> list[int]:
    """Takes 1,3,5-7 and, as nvmf_tgt -m does, [1,3,5-7] and 0xea."""
    if re.fullmatch(r"0[xX][0-9a-fA-F]+", text):
        cpus = parse_mask(text)
    else:
        cpus = []
        for part in (text[1:-1] if text[:1] + text[-1:] == "[]" else text).split(","):
            match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", part.strip())
            if not match or not int(match[1]) <= int(match[2] or match[1]) <= CPU_MAX:
                raise ValueError(f"{text!r} is not a list of CPUs such as 1,3,5-7, or a mask such as 0xea")
            cpus += range(int(match[1]), int(match[2] or match[1]) + 1)
    if not cpus:
        raise ValueError(f"{text!r} names no CPU")
    return sorted(set(cpus))


def format_cpus(cpus: Iterable[int]) -> str:
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(cpus))), lambda pair: pair[1] - pair[0]):
        run = [cpu for _, cpu in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(parts)


def parse_mask(text: str) -> list[int]:
    mask = int(text.replace(",", ""), 16)
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def format_mask(bits: Iterable[int]) -> str:
    """The kernel takes at most 32 bits between commas."""
    digits = f"{sum(1 << bit for bit in set(bits)):x}"
    return re.sub(r"(?<=.)(?=(?:.{8})+$)", ",", digits)


def parse_rate(text: str) -> int:
    """In bits per second."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)([kmg]?bit)", text.lower())
    units = {name.lower(): size for name, size in RATE_UNITS.items()}
    rate = Fraction(match[1]) * units[match[2]] if match else 0
    if not rate or rate % 8:
        raise ValueError(f"{text!r} is not a rate such as 500Mbit or 2.5Gbit, in whole bytes per second")
    return int(rate)


def format_rate(rate: int) -> str:
    whole = (f"{rate // size}{name}" for name, size in RATE_UNITS.items() if rate and rate % size == 0)
    return next(whole, "0bit")


def parse_pairs(text: str | None) -> dict[str, str]:
    """Of names and values in turn, such as "rx-usecs 0 tx-usecs 500"."""
    words = (text or "").split()
    return dict(zip(words[::2], words[1::2], strict=False))


def format_pairs(pairs: Mapping[str, object]) -> str:
    return " ".join(f"{name} {value}" for name, value in pairs.items())
