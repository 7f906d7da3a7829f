"""The installed headers and libraries, as a vendor's build sees them."""

import re

import abi
import pytest
from harness.install import compile_program, output_of, pkg_config
from harness.util import REPO

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
LANGUAGES = [("cc", "c", "c11"), ("c++", "c++", "c++11"), ("c++", "c++", "c++20")]
HEADERS = sorted(path.name for path in abi.INCLUDE.glob("nvlane/*.h"))

# fprintf and fwrite are missing because the library writes to memory with them. Without stdout and stderr they
# cannot print. kill is what a client asks for with spdk_kill_instance. sigtimedwait takes back the SIGPIPE
# that OpenSSL raises in a handshake.
FORBIDDEN = re.compile(
    r"_*(exit|Exit|quick_exit|abort|assert_fail|rte_exit|rte_panic|v?errx?|v?warnx?|error|error_at_line"
    r"|stdout|stderr|v?d?printf(_chk)?|puts|putchar|perror|psignal|v?syslog(_chk)?"
    r"|(sysv_|bsd_)?signal|sigaction|sigset|sigignore|signalfd|sigwait|sigwaitinfo|raise|alarm)"
)

PROGRAM = """
#include <nvlane/target.h>
#include <stdio.h>

/* A name that the library uses inside. */
int nvl_env_init(void) { return 0; }

int main(void)
{
	struct nvl_target_opts opts = { .size = sizeof(opts), .no_huge = true, .no_pci = true };
	struct nvl_target *target;
	struct nvl_error err;

	if (nvl_target_create(&opts, &target, &err) || nvl_target_start(target, &err) ||
	    nvl_target_check_health(target, 20000, &err) || nvl_target_destroy(target, &err))
		return puts(err.message), 1;
	puts(nvl_version());
	return nvl_env_init();
}
"""


def symbols(*nm_words):
    return set(output_of("nm", "--format=just-symbols", *nm_words).split())


@pytest.mark.parametrize("header", HEADERS)
def test_a_header_compiles_alone_and_shows_no_dependency(installed, header):
    source, flags = f"#include <nvlane/{header}>\n" * 2 + "int used;\n", pkg_config(installed, "--cflags")
    for compiler, language, standard in LANGUAGES:
        output_of(
            compiler, f"-std={standard}", *STRICT, *flags, "-fsyntax-only", "-x", language, "-", input=source
        )
    expanded = output_of("cc", *flags, "-E", "-dD", "-x", "c", "-", input=source)
    assert not re.search(r"\b(rte_|RTE_|json_object|io_uring)|/dpdk/", expanded)


def test_cpp_can_link_every_function(installed, tmp_path):
    source = "".join(f"#include <nvlane/{header}>\n" for header in HEADERS)
    source += "".join(f"auto *use_{name} = &{name};\n" for name in abi.prototypes()) + "int main() {}\n"
    flags = pkg_config(installed, "--cflags", "--libs")
    output_of("c++", "-x", "c++", "-", "-o", tmp_path / "program", *flags, input=source)


def test_both_libraries_export_exactly_what_the_headers_declare(installed):
    declared = set(abi.prototypes(installed / "include"))
    assert "nvl_target_create" in declared
    versioned = {f"{name}@@{abi.SYMBOL_VERSION}" for name in declared} | {abi.SYMBOL_VERSION}
    assert symbols("--dynamic", "--defined-only", installed / "lib/libnvlane.so") == versioned
    assert symbols("--extern-only", "--defined-only", installed / "lib/libnvlane.a") == declared


def test_the_shared_library_has_a_soname_and_the_shared_dpdk(installed):
    dynamic = output_of("readelf", "--dynamic", installed / "lib/libnvlane.so")
    assert f"soname: [{abi.SONAME}]" in dynamic and "[librte_eal.so." in dynamic
    assert not re.search("TEXTREL|RPATH|RUNPATH", dynamic)


def test_the_static_library_is_machine_code_without_dpdk(installed):
    archive = installed / "lib/libnvlane.a"
    sections = output_of("readelf", "--sections", "--wide", archive)
    assert " .text " in sections and ".gnu.lto_" not in sections
    assert "rte_eal_init" in symbols("--undefined-only", archive)


def test_the_library_has_no_means_to_exit_print_or_take_signals(installed):
    imported = symbols("--undefined-only", installed / "lib/libnvlane.a")
    assert "malloc" in imported
    if "on_exit" in imported:  # It only shortens an exit that the program has begun; see embedding.md.
        imported = set(imported) - {"_exit"}
    # Only drives without an IOMMU need a handler, and only a program that asks for those gets it.
    takes_signals = re.compile(r"\b(sigaction|raise)\(")
    assert [path.name for path in REPO.glob("lib/*/*.[ch]") if takes_signals.search(path.read_text())] == [
        "uio.c"
    ]
    imported = set(imported) - {"sigaction", "raise"}
    assert not set(filter(FORBIDDEN.fullmatch, imported))


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_a_program_built_with_pkg_config_runs_a_target(installed, tmp_path, static):
    (tmp_path / "main.c").write_text(PROGRAM)
    program = compile_program(installed, tmp_path / "main.c", tmp_path / "main", static=static)
    assert (abi.SONAME in output_of("readelf", "--dynamic", program)) != static
    assert output_of(program, env={}).split() == pkg_config(installed, "--modversion")
