"""The Debian packages, and a clean root that has them installed."""

import os
import platform
import shutil
import sys

import pytest
from harness.install import make, output_of
from harness.util import REPO, require

sys.path.insert(0, str(REPO / "test" / "guest"))


@pytest.fixture(scope="session")
def packages():
    """Their files, by name."""
    require(shutil.which("dpkg-shlibdeps"), "make deb needs dpkg-dev")
    make("deb")
    return {path.name.partition("_")[0]: path for path in (REPO / "build/deb").glob("*.deb")}


@pytest.fixture(scope="session")
def root(packages, tmp_path_factory):
    """Debian's minbase from this machine's mirror, with systemd, kmod and the packages. Tests leave it as it is."""
    require(os.geteuid() == 0 and shutil.which("mmdebstrap"), "a clean root needs root and mmdebstrap")
    suite = platform.freedesktop_os_release().get("VERSION_CODENAME")
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", f"Codename: {suite}"]
    mirrors = output_of(*query).split()
    require(mirrors, f"apt has no lists of Debian {suite}; run apt-get update")

    folder = tmp_path_factory.mktemp("debian")
    (folder / "apt.conf").write_text(output_of("apt-config", "dump", "--no-empty", "Acquire"))
    options = ["--mode=root", "--variant=minbase", f"--aptopt={folder}/apt.conf", "--dpkgopt=force-unsafe-io"]
    options += ["--hook-dir=/usr/share/mmdebstrap/hooks/file-mirror-automount", "--include=systemd,kmod"]
    options += [f"--include={shutil.copy(path, folder)}" for path in packages.values()]
    # Its mounts end with its namespace, whatever happens.
    output_of(
        "unshare", "--mount", "mmdebstrap", *options, suite, folder / "root", f"deb {mirrors[0]} {suite} main"
    )
    yield folder / "root"
    shutil.rmtree(folder)
