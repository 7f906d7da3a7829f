"""Boots the QEMU guest, through vm-run, and runs one of scenarios/*.sh in it.

To watch one scenario: /usr/bin/python3 -m pytest test/guest -s -k published
The test's temporary folder keeps target.log, console.log (the kernel's) and the drives' images.
"""

import os
import re
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import relay
from harness.util import require

HERE = Path(__file__).resolve().parent
REPO = HERE.parent.parent
BUILD = Path(os.environ.get("NVL_BUILD") or REPO / "build").resolve()
MIB = 1 << 20

# Fixed, because version managers' shims on the caller's PATH take seconds under emulation.
GUEST_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
GUEST_TOOLS = ("nvme", "fio", "jq", "mkfs.ext4", "mkfs.btrfs", "dmsetup", "losetup", "perl")
VM_RUN = HERE / "vm-run"
VM_RUN_TIMED_OUT = 124
VM_RUN_FAILED = 125
KERNEL_FETCH_SECONDS = 900
MOST_BOOTS = 3


@dataclass
class Namespace:
    image: Path
    block_size: int = 512
    properties: str = ""  # of QEMU's nvme-ns device, such as "ms=8,pi=1"; not for a drive's first


@dataclass
class Drive:
    """An emulated NVMe drive. The guest's Nth drive, counted from 1, is at 0000:0N:00.0."""

    namespaces: list[Namespace]
    properties: str = ""  # of QEMU's nvme device, such as "mdts=3,max_ioqpairs=2"
    multipath: bool = False

    def vm_run_options(self):
        first, *others = self.namespaces
        options = ["--multipath-nvme" if self.multipath else "--nvme", first.image]
        options += _block_size_options(first)
        if self.properties:
            assert not self.multipath, "vm-run would give the properties to the namespace"
            options += ["--with", self.properties]
        for namespace in others:
            options += ["--ns", namespace.image, *_block_size_options(namespace)]
            if namespace.properties:
                options += ["--with", namespace.properties]
        return options


def _block_size_options(namespace):
    size = namespace.block_size
    return ["--with", f"logical_block_size={size},physical_block_size={size}"]


class Guest:
    """One machine. The scenario can read and write `folder`, which it knows as $SHARE."""

    def __init__(self, folder):
        self.folder = folder
        self.drives = []

    def add_drive(self, properties="", *, block_sizes=(512,), mib=64, multipath=False):
        namespaces = []
        for nsid, block_size in enumerate(block_sizes, start=1):
            image = self.folder / f"drive{len(self.drives) + 1}-ns{nsid}.img"
            with image.open("wb") as file:
                file.truncate(mib * MIB)
            namespaces.append(Namespace(image, block_size))
        self.drives.append(Drive(namespaces, properties, multipath))
        return self.drives[-1]

    def run(
        self,
        scenario,
        *,
        cpus=2,
        memory_mib=2048,
        seconds=400,
        qemu=(),
        needs_target=True,
        expose=(),
        tap=False,
        iommu=True,
    ):
        """Fails unless the scenario exits 0. Its output goes to ours, where pytest captures it."""
        require_guest()
        if needs_target:
            target = BUILD / "bin/nvmf_tgt"
            require(target.exists(), f"{target} is not built; run ./configure && make")

        console = self.folder / "console.log"
        command = ["--cpus", cpus, "--mem", memory_mib, "--timeout", seconds]
        command += ["--share", self.folder, "--console", console]
        if needs_target:
            command += ["--expose", BUILD]
        if not iommu:
            command += ["--iommu", "off"]
        if tap:
            command += ["--tap", "tap0"]
        for folder in expose:
            command += ["--expose", folder]
        for drive in self.drives:
            command += drive.vm_run_options()
        for argument in qemu:
            command += ["--qemu", argument]
        command += ["--", "env", f"PATH={GUEST_PATH}", f"NVL_BUILD={BUILD}", f"SHARE={self.folder}"]
        command += ["bash", HERE / "scenarios" / f"{scenario}.sh"]

        status = self._boot_until_fair(command, console, seconds)
        outcome = f"took over {seconds} s" if status == VM_RUN_TIMED_OUT else f"exited with {status}"
        assert status == 0, f"{scenario}.sh {outcome}; its output is below, its logs are in {self.folder}"

    def _boot_until_fair(self, options, console, seconds):
        """Boots again, with the folder and its drives as they were, if the emulator ended the run."""
        with tempfile.TemporaryDirectory() as clean:
            _copy_folder(self.folder, clean)
            for boot in range(1, MOST_BOOTS + 1):
                status = self._boot(options, seconds)
                log = console.read_text(errors="replace") if console.exists() else ""
                fault = status == VM_RUN_FAILED and emulator_fault(log)
                if not fault or boot == MOST_BOOTS:
                    return status
                # A warning, because pytest shows it even if the test passes.
                warnings.warn(f"{fault}; boot {boot + 1} of {MOST_BOOTS}, from clean drives", stacklevel=3)
                shutil.rmtree(self.folder)
                _copy_folder(clean, self.folder)

    def _boot(self, options, seconds):
        # Not under $TMPDIR: the path of a Unix socket must fit in 108 bytes.
        with tempfile.TemporaryDirectory(dir="/tmp") as short, relay.qmp(self.folder, f"{short}/qmp"):
            command = [VM_RUN, "--qmp", f"{short}/qmp", *options]
            return subprocess.call([str(word) for word in command], cwd=REPO, timeout=seconds + 60)


def emulator_fault(console):
    """Why a dead guest's console clears the scenario of blame, or None."""
    if "vm-run: the guest died before the command began" in console:
        return "the guest died before its command began"
    # Only the first oops counts. Its Code line marks the byte after the trap, and a true int3 is cc.
    oops = re.search(r"Oops: (\w+).*?Code: [0-9a-f ]*?([0-9a-f]{2}) <", console, re.DOTALL)
    if oops and oops[1] == "int3" and oops[2] != "cc":
        return "QEMU ran an int3 that the guest's kernel had already removed"
    return None


def _copy_folder(source, destination):
    subprocess.run(["cp", "--archive", "--sparse=always", "-T", source, destination], check=True)


def require_guest():
    folders = GUEST_PATH.split(":")
    missing = [tool for tool in GUEST_TOOLS if not any(Path(folder, tool).exists() for folder in folders)]
    require(not missing, f"the guest needs {', '.join(missing)}; run scripts/pkgdep.sh test")
    fetch = subprocess.run(
        [VM_RUN, "--fetch"],
        capture_output=True,
        text=True,
        timeout=KERNEL_FETCH_SECONDS,
        check=False,
    )
    require(fetch.returncode == 0, fetch.stderr.strip())
