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
#   install    make install, the library and its ABI, the man pages, the completion and the manual's commands
#   deb        the Debian packages in a clean root, and their service under systemd in QEMU
#   sim        seeded runs of the simulator, and bugs planted to show that it finds them
#   fuzz       each libFuzzer target, briefly
#   soak       1,024 subsystems with 4,096 connections, and 15 s of churn
#   bench      a few rows of the benchmarks beside the floor, briefly; no speed is asserted
#   asan       the loopback and network tests under ASan and UBSan
#   tsan       the loopback and network tests under TSan
#   guest      the Linux host and emulated drives, in QEMU
#   rdma       the RDMA target and initiator over soft-RoCE, in QEMU
#   ceph       gateways in front of a real Ceph, in a network namespace, with the Linux host in QEMU
#   long       all loopback tests on posix sockets, ten minutes of soak, the slowest cases, and a deeper lint
# With no suite, all but long run. With CI set, a test that cannot run fails instead of being skipped.
# Among other suites, lint uses only the CPU time that they leave, and reports last. In a run of all suites,
# ceph and deb, which mostly wait, run beside those from network to bench.
set -euo pipefail
cd "$(dirname "$0")/.."

all=(lint unit loopback network tools fio report monitoring install deb sim fuzz soak bench asan tsan guest rdma ceph)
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
# The tests start Python thousands of times, and a guest cannot write the compiled modules itself.
unset PYTHONDONTWRITEBYTECODE

# Spreads the files over processes. The tests of one file stay together and in order.
pytest_on() { # PROCESSES PYTEST_ARGUMENT...
    local spread=(--numprocesses "$1" --dist loadfile --max-worker-restart 0)
    "$python" -c 'import xdist' 2>/dev/null || spread=()
    "${pytest[@]}" "${spread[@]}" "${@:2}"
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

# All run on the default sockets. Those that concern the socket layer also run on the others.
loopback_tests() {
    local names=(abort authentication buffers connect connections daemon floods framing fuzz_findings io keep_alive
        memory ordering own_stalls perf placement preloaded_stack process_limits reactor_calls remote_disks
        remote_outages remote_protocol silent_paths socket_choice termination tls upgrade_connections zerocopy)
    names=("${names[@]/#/test/loopback/test_}")
    if [[ $NVL_SOCK_IMPL == uring ]]; then
        pytest_on 3 test/loopback
    else
        "${pytest[@]}" "${names[@]/%/.py}"
    fi
}

network_tests() { # [PYTEST_OPTION...]
    local private=(unshare --net)
    ((EUID == 0)) || private+=(--map-root-user)
    "${private[@]}" true || { cannot "skipping the network tests: cannot make a network namespace"; return; }
    PATH=$PATH:/usr/sbin:/sbin NVL_PRIVATE_NETWORK=1 on_both_sockets_at_once "${private[@]}" "${pytest[@]}" test/network "$@"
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
    on_both_sockets_at_once loopback_tests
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

suite_bench() {
    ((EUID == 0 && $(nproc) > 1)) || { cannot "skipping the benchmarks: they need root and two cores"; return; }
    build
    PEER='' "$python" test/bench/compare.py --smoke digests-4k reads-beside-bulk ram-write-4k tls-write-4k tls-read-128k
    PEER='' "$python" test/bench/compare_nic.py --smoke --sock-option zerocopy_threshold=4096 read-4k file-read-4k
    PEER='' "$python" test/bench/volumes.py --smoke --directory /dev/shm ram-deep ram-first file-open
    PEER='' "$python" test/bench/arrays.py --smoke --directory /dev/shm raid0-read raid1-write file-cold ram-return
    "$python" test/bench/upgrade.py --smoke --directory /dev/shm
}

use_sanitizer() { # VARIANT
    build "$1"
    export NVL_BUILD=build/$1 NVL_SANITIZED=1
}

suite_asan() {
    use_sanitizer asan
    on_both_sockets_at_once loopback_tests
    network_tests -k follow
}

# It is slow, so the loopback tests use only the default sockets, or those that NVL_SOCK_IMPL names.
suite_tsan() {
    use_sanitizer tsan
    export TSAN_OPTIONS="atexit_sleep_ms=0 ${TSAN_OPTIONS-}" # or every process sleeps for a second as it exits
    NVL_SOCK_IMPL=${NVL_SOCK_IMPL:-uring} pytest_on 3 test/loopback
    network_tests -k follow
}

# A guest keeps one core busy, and takes up to 3 GiB.
in_guests() { pytest_on "$(($(nproc) > 1 ? 2 : 1))" --dist load "$@"; } # PYTEST_ARGUMENT...

suite_guest() {
    build
    in_guests test/guest
}

suite_rdma() { # [PYTEST_OPTION...]
    local source
    grep -qx 'RDMA := y' mk/config.mk || { cannot "skipping the RDMA tests: this build has no RDMA"; return; }
    source=$(test/fio/headers.sh) || { cannot "skipping the RDMA tests: fio's headers are missing"; return; }
    quiet_make FIO_DIR="$source" all tests
    in_guests test/rdma "$@"
}

# With the guest's tap. Nothing can be downloaded there, so Ceph is fetched first.
beside_ceph() { # COMMAND...
    grep -qx 'RBD := y' mk/config.mk || { cannot "skipping the Ceph tests: this build has no Ceph"; return; }
    if ! PYTHONPATH='test' "$python" -c 'from harness import ceph; ceph.programs()' || ! test/guest/vm-net true; then
        cannot "skipping the Ceph tests: cannot fetch Ceph, or make a network namespace with a tap"
        return
    fi
    NVL_PRIVATE_NETWORK=1 test/guest/vm-net "$@"
}

suite_ceph() {
    build
    beside_ceph "${pytest[@]}" test/ceph
    (($(nproc) < 2)) || beside_ceph "$python" test/bench/ceph.py --rounds 1 --seconds 1
}

suite_long() {
    build
    NVL_SOCK_IMPL=posix pytest_on 3 test/loopback
    NVL_SOAK_SECONDS=600 "${pytest[@]}" -s test/soak
    NVL_CALL_OFF=1 "${pytest[@]}" test/loopback/test_upgrade_controllers.py -k called
    NVL_ALL_ARRAYS=1 "${pytest[@]}" test/loopback/test_{raid_restarts,replugging}.py
    NVL_KILL_ROUNDS=20 "${pytest[@]}" test/guest -k kill
    NVL_ANALYZER_NODES=225000 suite_lint
}

run_suite() { # SUITE; sets $status
    local began=$SECONDS
    echo "== $1"
    # Not inside a condition, which would switch off set -e for the whole suite.
    set +e
    (set -e; "suite_$1")
    status=$?
    set -e
    echo "== $1 took $((SECONDS - began)) s"
}

# Runs a suite, or several in turn, in the background. $lanes maps the job's process ID to its output.
start_lane() { # idle|normal SUITE...
    local output
    # What it shares with other suites is made first. It reports any failure of these itself.
    { build; test/fio/headers.sh; } &>/dev/null || :
    output=$(mktemp)
    set -m # a process group of its own, so that all of it can be ended
    (
        set +m
        [[ $1 == normal ]] || chrt --idle --pid 0 "$BASHPID" || renice -n 19 -p "$BASHPID" >/dev/null || :
        for name in "${@:2}"; do
            run_suite "$name"
            ((status != 0)) || echo "== $name passed"
        done
    ) </dev/null &>"$output" &
    lanes[$!]=$output
    set +m
}

finish_lane() { # PID SUITE...
    local name
    wait "$1" || :
    cat "${lanes[$1]}"
    for name in "${@:2}"; do
        grep -qax "== $name passed" "${lanes[$1]}" || failed+=("$name")
    done
    rm "${lanes[$1]}"
    unset "lanes[$1]"
}

end_lanes() {
    local pid
    for pid in "${!lanes[@]}"; do
        kill -- "-$pid" 2>/dev/null || :
        rm -f "${lanes[$pid]}"
    done
}

waiting=()
(($#)) || waiting=(ceph deb)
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
"$python" -m compileall -q scripts || : # lint names what is wrong

failed=() lanes=() lint_pid='' waiting_pid=''
NVL_FAILURES=$(mktemp) # see conftest.py
export NVL_FAILURES
trap 'end_lanes; rm -f "$NVL_FAILURES"' EXIT
for suite; do
    if [[ $suite == lint && $# -gt 1 && -z $lint_pid ]]; then
        start_lane idle lint
        lint_pid=$!
        continue
    fi
    [[ " ${waiting[*]} " != *" $suite "* ]] || continue
    if [[ $suite == network && ${#waiting[@]} -gt 0 ]]; then
        start_lane normal "${waiting[@]}"
        waiting_pid=$!
    fi
    [[ $suite != asan || -z $waiting_pid ]] || finish_lane "$waiting_pid" "${waiting[@]}"
    run_suite "$suite"
    ((status == 0)) || failed+=("$suite")
done
[[ -z $lint_pid ]] || finish_lane "$lint_pid" lint
head -n 150 "$NVL_FAILURES"
((${#failed[@]} == 0)) || echo "Failed suites: ${failed[*]}"
echo "suites: $(($# - ${#failed[@]})) passed, ${#failed[@]} failed"
((${#failed[@]} == 0))
