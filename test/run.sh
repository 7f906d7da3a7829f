#!/bin/bash
# Builds nvlane and runs its tests. It installs what they need.
#
# Usage: test/run.sh [SUITE...]
#   lint       warnings, formatting, static analysis, layering and generated files
#   unit       CUnit tests, plain and under ASan and UBSan
#   loopback   the real daemon against a host of its own, and SPDK's client; needs no root
#   network    placement and busy polling over a veth pair, in a network namespace of its own
#   tools      adq.py against models of NICs
#   fio        the fio engine under the installed fio, with headers from Debian's source package
#   report     report.py on one machine, and over ssh between network namespaces
#   monitoring the metrics under promtool and a real Prometheus
#   install    make install, the library and its ABI, the man pages and the completion
#   deb        the Debian packages in a clean root, and their service under systemd in QEMU
#   sim        seeded runs of the simulator, and bugs planted to show that it finds them
#   fuzz       each libFuzzer target, briefly
#   soak       1,024 subsystems with 4,096 connections, and 15 s of churn
#   asan       the loopback and network tests under ASan and UBSan
#   tsan       the loopback and network tests under TSan
#   guest      the Linux host and emulated drives, in QEMU
#   long       ten minutes of soak, and the guest's kill -9 test with all 20 rounds
# With no suite, all but long run. With CI set, a test that cannot run fails instead of being skipped.
set -euo pipefail
cd "$(dirname "$0")/.."

all=(lint unit loopback network tools fio report monitoring install deb sim fuzz soak asan tsan guest)
tools=$PWD/build/tools
python=/usr/bin/python3

cannot() { # REASON
    echo "test/run.sh: $1" >&2
    [[ -z ${CI-} ]] || exit 1
}

install_tools() {
    cmp -s test/requirements.txt "$tools/requirements.txt" && return
    "$python" -m venv "$tools" && "$tools/bin/pip" install --quiet -r test/requirements.txt &&
        cp test/requirements.txt "$tools"
}

quiet_make() { make --silent --no-print-directory -j"$(nproc)" say=@: WERROR=y "$@"; }

build() { # [VARIANT]
    quiet_make VARIANT="${1-}" all tests
}

pytest=("$python" -m pytest -q -rs -p no:cacheprovider)
export NVL_SPDK_RPC=$tools/bin/spdk-rpc

on_both_sockets() { # COMMAND...
    NVL_SOCK_IMPL=posix "$@"
    NVL_SOCK_IMPL=uring "$@"
}

# For tests that mostly wait, and share nothing.
on_both_sockets_at_once() { # COMMAND...
    local output status=0
    output=$(mktemp)
    NVL_SOCK_IMPL=posix "$@" &>"$output" &
    NVL_SOCK_IMPL=uring "$@" || status=$?
    wait $! || status=$?
    echo "-- and with posix sockets:"
    cat "$output"
    rm "$output"
    return "$status"
}

network_tests() { # [PYTEST_OPTION...]
    local private=(unshare --net)
    ((EUID == 0)) || private+=(--map-root-user)
    "${private[@]}" true || { cannot "skipping the network tests: cannot make a network namespace"; return; }
    PATH=$PATH:/usr/sbin:/sbin NVL_PRIVATE_NETWORK=1 on_both_sockets "${private[@]}" "${pytest[@]}" test/network "$@"
}

suite_lint() {
    [[ -x $tools/bin/ruff ]] || { cannot "skipping lint: ruff and mypy are not installed"; return; }
    build
    PATH=$tools/bin:$PATH test/lint.sh
}

suite_unit() {
    build
    build/test/unit
    build asan
    build/asan/test/unit
}

suite_loopback() {
    build
    on_both_sockets_at_once "${pytest[@]}" test/loopback
}

suite_network() {
    build
    network_tests
}

suite_tools() {
    build
    "${pytest[@]}" test/tools
}

suite_fio() {
    local source
    source=$(test/fio/headers.sh) || { cannot "skipping the fio tests: fio's headers are missing"; return; }
    quiet_make FIO_DIR="$source" all
    "${pytest[@]}" test/fio
}

suite_report() {
    build
    "${pytest[@]}" test/report
}

suite_monitoring() {
    build
    "${pytest[@]}" test/monitoring
}

suite_install() {
    build
    "${pytest[@]}" test/install
}

suite_deb() {
    build
    "${pytest[@]}" test/deb
}

suite_sim() { test/sim/run.sh; }
suite_fuzz() { test/fuzz/run.sh; }

suite_soak() {
    build
    "${pytest[@]}" test/soak
}

use_sanitizer() { # VARIANT
    build "$1"
    export NVL_BUILD=build/$1 NVL_SANITIZED=1
}

suite_asan() {
    use_sanitizer asan
    on_both_sockets_at_once "${pytest[@]}" test/loopback
    network_tests -k follow
}

# It is slow, so the loopback tests use only the default sockets, or those that NVL_SOCK_IMPL names.
suite_tsan() {
    use_sanitizer tsan
    NVL_SOCK_IMPL=${NVL_SOCK_IMPL:-uring} "${pytest[@]}" test/loopback
    network_tests -k follow
}

suite_guest() {
    build
    "${pytest[@]}" test/guest
}

suite_long() {
    build
    NVL_SOAK_SECONDS=600 "${pytest[@]}" -s test/soak
    NVL_KILL_ROUNDS=20 "${pytest[@]}" test/guest -k kill
}

(($#)) || set -- "${all[@]}"
for suite; do
    [[ $(type -t "suite_$suite") == function ]] && continue
    sed -n '2,/^set /s/^# \?//p' "$0"
    [[ $suite == -h || $suite == --help ]] && exit
    echo "test/run.sh: there is no suite '$suite'" >&2
    exit 2
done

scripts/pkgdep.sh test || cannot "some packages are missing; tests that need them will be skipped"
install_tools || cannot "cannot install the Python tools; tests that need them will be skipped"
[[ -e mk/config.mk ]] || ./configure

failed=()
for suite; do
    echo "== $suite"
    began=$SECONDS
    # Not inside a condition, which would switch off set -e for the whole suite.
    set +e
    (set -e; "suite_$suite")
    status=$?
    set -e
    ((status == 0)) || failed+=("$suite")
    echo "== $suite took $((SECONDS - began)) s"
done
((${#failed[@]} == 0)) || echo "Failed suites: ${failed[*]}"
echo "suites: $(($# - ${#failed[@]})) passed, ${#failed[@]} failed"
((${#failed[@]} == 0))
