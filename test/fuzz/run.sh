#!/bin/bash
# Builds the fuzz targets and runs each for a time. See docs/fuzzing.md.
#
# Usage: test/fuzz/run.sh [SECONDS [TARGET...]]
#   SECONDS   for each target; 10 if left out
#   TARGET    pdu, commands, rpc, initiator, auth, store or array; all if left out
# Each run goes on from the corpus in build/fuzz/work/TARGET, where it also leaves an input that fails.
set -euo pipefail
cd "$(dirname "$0")/../.."

declare -A input_bytes=([pdu]=10000 [commands]=3000 [rpc]=6000 [initiator]=10000 [auth]=482 [store]=960 [array]=64)
work=build/fuzz/work
seconds=${1-10}
targets=("${@:2}")
((${#targets[@]})) || targets=(pdu commands rpc initiator auth store array)

usage() { # STATUS
    sed -n '2,/^set /s/^# \?//p' test/fuzz/run.sh
    exit "$1"
}

[[ $seconds != -h && $seconds != --help ]] || usage 0
[[ $seconds =~ ^[1-9][0-9]*$ ]] || usage 2 >&2
for target in "${targets[@]}"; do
    [[ $target && ${input_bytes[$target]-} ]] || usage 2 >&2
done

[[ -e mk/config.mk ]] || ./configure
make --silent --no-print-directory -j"$(nproc)" say=@: WERROR=y VARIANT=fuzz fuzzers
test/fuzz/seeds.py "$work"

# The rpc target writes files for every input, which is quickest in memory.
scratch=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
trap 'rm -rf "$scratch"' EXIT

failed=()
for target in "${targets[@]}"; do
    here=$work/$target
    mkdir -p "$here/corpus"
    if TMPDIR=$scratch UBSAN_OPTIONS=print_stacktrace=1 "build/fuzz/test/fuzz_$target" \
        -max_total_time="$seconds" -max_len="${input_bytes[$target]}" -timeout=20 -malloc_limit_mb=64 \
        -dict="$here/dictionary" -artifact_prefix="$here/" "$here/corpus" "$here/seeds" &>"$here/log"; then
        sed -En "s/^#([0-9]+)\s+DONE +cov: ([0-9]+).*/$target: \1 inputs, \2 edges/p" "$here/log"
    else
        sed -E '/^(#[0-9]|0x|INFO: )/d' "$here/log" | tail -n 100
        failed+=("$target")
    fi
done
((${#failed[@]} == 0)) || { echo "Failed fuzz targets: ${failed[*]}"; exit 1; }
