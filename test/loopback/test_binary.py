"""What the program asks of a machine, and what DPDK may not do to it."""

import os
import platform
import re
import shutil
import subprocess

from harness.target import BINARY
from harness.util import require

# AVX, AVX-512, BMI and their contemporaries. Not tzcnt, which older CPUs run as bsf.
NEWER_INSTRUCTION = re.compile(
    r"v\w+|lzcnt|movbe|andn|bextr|bls[ir]|blsmsk|bzhi|mulx|pdep|pext|rorx|s[ah][lr]x"
)
# Called only after the CPU has been asked whether it has AVX.
GUARDED_FUNCTION = re.compile(r"<clear_upper_halves[.\w]*>:\n.*?\n\n", re.DOTALL)


def test_it_needs_no_instruction_beyond_sse_4_2():
    """That much is what DPDK's own code, which is linked in, has been compiled for."""
    require(platform.machine() == "x86_64" and shutil.which("objdump"), "this needs objdump on x86-64")
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", BINARY], text=True)
    used = set(re.findall(r"^ +[0-9a-f]+:\t(\w+)", GUARDED_FUNCTION.sub("", listing), re.MULTILINE))
    assert "mov" in used, "the listing was not understood"
    assert not set(filter(NEWER_INSTRUCTION.fullmatch, used))


def test_dpdk_does_not_pin_the_thread_that_starts_the_target(target):
    assert os.sched_getaffinity(target.process.pid) == os.sched_getaffinity(0)
