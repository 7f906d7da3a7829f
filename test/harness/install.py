"""Runs make, and builds programs against an installed libnvlane."""

import os
import shlex
import subprocess

from .util import REPO

BUILD_SECONDS = 900


def output_of(*command, **options):
    """Standard output of a command that must succeed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, capture_output=True, errors="surrogateescape", timeout=BUILD_SECONDS, check=False, **options
    )
    assert done.returncode == 0, f"{shlex.join(words)} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def make(*words):
    return output_of("make", "--silent", f"-j{os.cpu_count()}", *words, cwd=REPO)


def pkg_config(prefix, *options):
    env = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    return shlex.split(output_of("pkg-config", *options, "nvlane", env=env))


def compile_program(prefix, source, program, *flags, static=False):
    """Gives `program`, which finds the library by itself. If `static`, it holds libnvlane.a."""
    libs = pkg_config(prefix, "--libs", *["--static"] * static)
    if static:
        libs[libs.index("-lnvlane")] = "-l:libnvlane.a"
    warnings = ["-Wall", "-Wextra", "-Werror"]
    output_of("cc", "-g", *warnings, *pkg_config(prefix, "--cflags"), source, "-o", program, *libs, *flags)
    return program
