"""What the file does not say: the disks, and the kernel target if it is still there. No disk is
read or written."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
import struct
from dataclasses import dataclass
from pathlib import Path

CONFIGFS = Path("/sys/kernel/config/nvmet")
FILE_BLOCK_MAX = 4096


@dataclass(frozen=True)
class Disk:
    identity: tuple[int, int]
    is_device: bool
    block_size: int  # as the kernel target shows it
    size: int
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
        return Disk((about.st_dev, about.st_ino), False, max(block_size, 512), about.st_size)
    if not stat.S_ISBLK(about.st_mode):
        raise OSError(0, "it is neither a file nor a block device")
    folder = Path(f"/sys/dev/block/{os.major(about.st_rdev)}:{os.minor(about.st_rdev)}")
    queue = folder / ("../queue" if (folder / "partition").exists() else "queue")
    block_size = int((queue / "logical_block_size").read_text())
    size = int((folder / "size").read_text()) * 512
    return Disk((about.st_rdev, -1), True, block_size, size, attribute(queue / "zoned") not in ("", "none"))


def other_use(path: str, disk: Disk) -> str:
    """The kernel target shares a disk with anything. Ours does not."""
    if disk.is_device:
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_EXCL))
        except OSError as error:
            if error.errno == errno.EBUSY:
                return "is mounted or otherwise in use; unmount or release it first"
        return ""
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            if os.path.samefile(attribute(backing), path):
                return f"is in use as /dev/{backing.parts[3]}; detach that first"
    return ""


def is_read_only_for(peer: socket.socket, path: str) -> bool:
    """A service has its own view of the file systems."""
    pid = struct.unpack("i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
    try:
        return bool(os.statvfs(f"/proc/{pid}/root{os.path.realpath(path)}").f_flag & os.ST_RDONLY)
    except OSError:
        return False
