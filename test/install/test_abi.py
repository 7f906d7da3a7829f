"""The headers keep the stored ABI, and the check tells additions from breaks."""

import re
import shutil

import abi
import pytest
from harness.util import require

PLANTED = """
#include <stddef.h>
#define NVL_PLANTED_FLAG (1u << 2)
enum { NVL_PLANTED_LIMIT = 7 };
enum nvl_planted_kind { NVL_PLANTED_A, NVL_PLANTED_B };
struct nvl_planted_pair { int first, second; };
struct nvl_planted_opts { size_t size; struct nvl_planted_pair *pair; unsigned low, high; void (*done)(int); };
int nvl_planted(const struct nvl_planted_opts *opts, unsigned count);
"""

ADDITIONS = {
    "a function": ("int nvl_planted(", "void nvl_other(void); int nvl_planted("),
    "fields at the end of options": ("(int); };", "(int); const char *more; int most; };"),
    "a last enumerator": ("NVL_PLANTED_B", "NVL_PLANTED_B, NVL_PLANTED_C"),
}
BREAKS = {
    "a function is gone": ("int nvl_planted(", "int nvl_renamed("),
    "a parameter is wider": ("unsigned count", "size_t count"),
    "a parameter more": ("unsigned count", "unsigned count, int more"),
    "a field in the middle of options": ("unsigned low,", "unsigned added, low,"),
    "fields change places": ("low, high", "high, low"),
    "the last field is gone": ("void (*done)(int);", ""),
    "a callback changes, beside a new last field": ("(int); };", "(long); int more; };"),
    "a struct with no size grows": ("first, second", "first, second, third"),
    "enumerators move": ("NVL_PLANTED_A,", "NVL_PLANTED_C, NVL_PLANTED_A,"),
    "a flag moves": ("1u << 2", "1u << 3"),
    "a constant changes": ("= 7", "= 8"),
}


@pytest.fixture(scope="module", autouse=True)
def needs_abigail():
    require(shutil.which("abidiff") and shutil.which("gcc"), "this needs abigail-tools and gcc")


def breaks_after(folder, header, old, new):
    before = abi.describe(folder)
    path = folder / "nvlane" / header
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return abi.breaks(before, abi.describe(folder))


@pytest.fixture
def planted(tmp_path):
    (tmp_path / "nvlane").mkdir()
    (tmp_path / "nvlane/planted.h").write_text(PLANTED)
    return tmp_path


def test_the_installed_headers_keep_the_stored_abi(installed):
    report = abi.breaks(abi.STORED.read_text(), abi.describe(installed / "include"))
    assert not report, f"{report}\nA break needs a new soname. After additions, make abi stores them too."


def test_the_description_holds_no_path_and_no_private_type():
    stored = abi.STORED.read_text()
    assert "nvl_target_create@@NVLANE_1.0" in stored and "/" not in re.sub("</|/>", "", stored)
    assert re.search(r"<class-decl name='nvl_target' .*is-declaration-only='yes'", stored)


def test_a_break_in_a_real_header_is_found(tmp_path):
    include = shutil.copytree(abi.INCLUDE, tmp_path / "include")
    assert "nvl_error" in breaks_after(include, "error.h", "int code;", "long code;")


@pytest.mark.parametrize("change", ADDITIONS)
def test_an_addition_passes(planted, change):
    assert breaks_after(planted, "planted.h", *ADDITIONS[change]) == ""


@pytest.mark.parametrize("change", BREAKS)
def test_a_break_fails(planted, change):
    assert "planted" in breaks_after(planted, "planted.h", *BREAKS[change]).lower()


def test_a_field_in_the_padding_at_the_end_fails(planted):
    assert breaks_after(planted, "planted.h", "(int); };", "(int); char last; };") == ""
    assert "planted" in breaks_after(planted, "planted.h", "char last;", "char last, padding;")
