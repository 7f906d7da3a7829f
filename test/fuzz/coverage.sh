#!/bin/bash
# Shows how much of the code that each fuzz target is meant for its corpus reaches. Run test/fuzz/run.sh first.
#
# Usage: test/fuzz/coverage.sh [TARGET...]
# The count of every line goes to build/fuzz/work/TARGET/lines.txt.
set -euo pipefail
cd "$(dirname "$0")/../.."

declare -A meant_for=(
    [pdu]="lib/pdu/*.c lib/nvmf_tcp/*.c lib/sock/psk.c lib/sock/tls_handshake.c"
    [commands]="lib/nvmf/*.c"
    [rpc]="lib/jsonrpc/*.c lib/rpc/*.c lib/target/reservation_file.c"
    [initiator]="lib/nvme/tcp*.c lib/nvme/identify.c lib/nvme/discovery.c"
    [auth]="lib/auth/*.c lib/nvmf/auth.c"
    [store]="lib/lvol/*.c app/check/store*.c app/check/entries.c"
    [array]="lib/raid/*.c app/check/array*.c"
)
(($#)) || set -- pdu commands rpc initiator auth store array

make --silent --no-print-directory -j"$(nproc)" say=@: VARIANT=fuzz-coverage fuzzers
for target; do
    here=build/fuzz/work/$target
    program=build/fuzz-coverage/test/fuzz_$target
    mapfile -t sources < <(for pattern in ${meant_for[$target]}; do echo "$pattern"; done)
    LLVM_PROFILE_FILE=$here/counts.raw "$program" -runs=0 "$here/corpus" "$here/seeds" &>"$here/coverage.log"
    llvm-profdata merge -o "$here/counts" "$here/counts.raw"
    llvm-cov show "$program" -instr-profile="$here/counts" "${sources[@]}" >"$here/lines.txt"
    echo "== $target: lines, lines missed, and the share reached"
    llvm-cov report "$program" -instr-profile="$here/counts" "${sources[@]}" |
        awk '$10 ~ /%$/ { printf "%-26s %5d %5d %8s\n", $1, $8, $9, $10 }'
done
