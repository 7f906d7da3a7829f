"""Debian packages that are unpacked and not installed, because installing would start daemons on this machine."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from .target import BINARY
from .util import require

SECONDS = 300


def unpacked(name, *packages):
    """A folder of the build that has their files. Only the first call needs the network."""
    root = BINARY.parents[1] / "test/packages" / name
    if root.exists():
        return root
    require(shutil.which("apt-get"), f"there is no apt-get to fetch {', '.join(packages)}")
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        argv = ["apt-get", "-o", "Acquire::Retries=3", "download", *packages]
        download = subprocess.run(
            argv, cwd=folder, capture_output=True, text=True, timeout=SECONDS, check=False
        )
        require(download.returncode == 0, f"cannot download {', '.join(packages)}: {download.stderr}")
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, f"{folder}/root"], check=True, timeout=SECONDS)
        Path(folder, "root").rename(root)
    return root
