"""What the file does not say: the disks, and the kernel target if it is still there. Nothing is opened
but attributes."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass
from pathlib import Path

CONFIGFS = Path("/sys/kernel/config/nvmet")
FILE_BLOCK_MAX = 4096


@dataclass(frozen=True)
class Disk:
    identity: tuple[int, int]
    is_device: bool
    block_size: int  # as the kernel target shows it
    zoned: bool = False


def attribute(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except (OSError, ValueError):
        return ""


def kernel_attribute(*names: str) -> str:
    if any("/" in name or name == ".." for name in names):
        return ""
    return attribute(CONFIGFS.joinpath(*names))


def ipv6_takes_ipv4() -> bool:
    return attribute(Path("/proc/sys/net/ipv6/bindv6only")) != "1"


def examine(path: str) -> Disk:
    about = os.stat(path)
    if stat.S_ISREG(about.st_mode):
        # The kernel takes the file system's block. Either figure may be a larger size that it prefers.
        block_size = min(about.st_blksize, os.statvfs(path).f_bsize, FILE_BLOCK_MAX)
        return Disk((about.st_dev, about.st_ino), False, max(block_size, 512))
    if not stat.S_ISBLK(about.st_mode):
        raise OSError(0, "it is neither a file nor a block device")
    folder = Path(f"/sys/dev/block/{os.major(about.st_rdev)}:{os.minor(about.st_rdev)}")
    queue = folder / ("../queue" if (folder / "partition").exists() else "queue")
    block_size = int((queue / "logical_block_size").read_text())
    return Disk((about.st_rdev, -1), True, block_size, attribute(queue / "zoned") not in ("", "none"))
