#!/bin/bash
# The simulator's CI suite: seeds under ASan and UBSan, coverage, replay and planted bugs.
set -euo pipefail
cd "$(dirname "$0")/../.."

replayed=50
sim=build/asan/test/sim
# Without this, UBSan would end the process without naming the seed.
export UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1

[[ -e mk/config.mk ]] || ./configure
make --silent --no-print-directory -j"$(nproc)" say=@: WERROR=y VARIANT=asan sim

hashes() { grep -E '^[0-9]+ [0-9a-f]{16}$'; }

run_seeds() { # COUNT [FLAG]
    local seeds=$1 flags=(--hashes "${@:2}") output again
    output=$("$sim" "${flags[@]}" --coverage 1 "$seeds") || { grep -v '^[0-9]' <<<"$output"; exit 1; }
    grep -v '^[0-9]' <<<"$output"

    # The last seeds, so that the second process has not run what the first had before them.
    again=$("$sim" "${flags[@]}" --twice $((seeds - replayed + 1)) "$replayed")
    diff <(hashes <<<"$output" | tail -n "$replayed") <(hashes <<<"$again") ||
        { echo "test/sim/run.sh: those seeds went differently in another process" >&2; exit 1; }
    echo "$replayed seeds replayed exactly, in one process and in another"
}

# The longest kind runs beside the others, and reports after them.
report=$(mktemp)
run_seeds 600 >"$report" &
beside=$!
trap 'wait; cat "$report"; rm "$report"' EXIT
run_seeds 1200 --store
run_seeds 400 --array
wait "$beside"
test/sim/plant_bugs.py
