"""Describes libnvlane's ABI and compares it with libnvlane.abi. As a program (make abi), it stores it there.

What abidw reads is a library of empty functions, made from the public headers. So the description holds no private
type and no path, and does not depend on how the real library was optimised. test_library.py shows that the
real one has the same functions, soname and symbol version.
"""

import re
import subprocess
import tempfile
import xml.etree.ElementTree as ET
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "include"
STORED = Path(__file__).with_name("libnvlane.abi")
SONAME, SYMBOL_VERSION = "libnvlane.so.1", "NVLANE_1.0"
ABIDW_OPTIONS = ["--no-corpus-path", "--no-comp-dir-path", "--no-show-locs", "--no-architecture"]
ABIDW_OPTIONS += ["--no-elf-needed", "--no-parameter-names", "--type-id-style", "hash"]


def _includes(include):
    return "".join(f"#include <nvlane/{path.name}>\n" for path in sorted(include.glob("nvlane/*.h")))


def _gcc(include, source, *options, folder=None):
    command = ["gcc", "-std=gnu2x", f"-I{include}", "-x", "c", "-", *options]
    return subprocess.check_output(command, input=source, text=True, cwd=folder)


def prototypes(include=INCLUDE):
    """Each public function's, by its name, as the compiler understood it."""
    with tempfile.NamedTemporaryFile("r") as listing:
        _gcc(include, _includes(include), "-fsyntax-only", "-aux-info", listing.name)
        found = re.findall(r"/nvlane/\w+\.h:\d+:\w+ \*/ extern (.*);", Path(listing.name).read_text())
    return {re.search(r"(\w+) \((?!\*)", text)[1]: text for text in found}


def _unreached(include):
    """Functions that bring in what no prototype does, such as flags."""
    text = _gcc(include, _includes(include), "-E", "-P", "-dD")
    for kind, name in re.findall(r"\b(struct|union|enum) (nvl_\w+) \{", text):
        yield f"void type_{name}({kind} {name} *)"
    constants = re.findall(r"^#define (NVL_(?!VERSION)\w+) [-(]*\d[^\"\n]*$", text, re.MULTILINE)
    for body in re.findall(r"\benum \{(.*?)\}", text, re.DOTALL):
        constants += re.findall(r"(?:^|,)\s*(NVL_\w+)", body)
    for name in constants:
        yield f"enum of_{name} {{ value_of_{name} = {name} }}; void constant_{name}(enum of_{name})"


def describe(include=INCLUDE):
    functions = [*prototypes(include).values(), *_unreached(include)]
    source = _includes(include) + "".join(f"{function} {{}}\n" for function in functions)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "map").write_text(f"{SYMBOL_VERSION} {{ global: *; }};")
        link = ["-shared", "-nostdlib", f"-Wl,-soname,{SONAME},--version-script,map", "-o", SONAME]
        _gcc(include, source, "-w", "-g", "-fPIC", *link, folder=folder)
        return subprocess.check_output(["abidw", *ABIDW_OPTIONS, SONAME], text=True, cwd=folder)


def _growable(description):
    """The structs that begin with their own size."""
    structs = description.iterfind(".//class-decl[data-member]")
    return {
        node.get("name"): node
        for node in structs
        if node.find(".//var-decl").get("name") in ("size", "struct_size")
    }


def _drop_appended_fields(old, new):
    """abidiff's own rule for this would also hide other changes to such a struct."""
    before = _growable(old)
    for name, struct in _growable(new).items():
        appended = (
            struct.findall("data-member")[len(before[name].findall("data-member")) :]
            if name in before
            else []
        )
        # An older program may have left rubbish in the padding at its struct's end.
        if appended and int(appended[0].get("layout-offset-in-bits")) < int(before[name].get("size-in-bits")):
            continue
        for member in appended:
            struct.remove(member)
        if appended:
            struct.set("size-in-bits", before[name].get("size-in-bits"))


def breaks(stored, current):
    """abidiff's report on what a program built for `stored` would notice; empty if nothing."""
    old, new = ET.fromstring(stored), ET.fromstring(current)
    _drop_appended_fields(old, new)
    with tempfile.TemporaryDirectory() as folder:
        for name, description in (("old", old), ("new", new)):
            # abidiff recognises the format by its first bytes, quotes included.
            Path(folder, name).write_text(ET.tostring(description, encoding="unicode").replace('"', "'"))
        command = ["abidiff", "--no-default-suppression", "--no-added-syms", "old", "new"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert not done.returncode & 3, f"abidiff failed: {done.stderr}"
    return done.stdout if done.returncode else ""


if __name__ == "__main__":
    STORED.write_text(describe())
