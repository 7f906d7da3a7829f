# shellcheck shell=bash
# What the RDMA initiator must do against any target. That serves $FAR_NQN, with 8 MiB in blocks of 512 bytes.
# shellcheck source-path=SCRIPTDIR source=rdma_lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/rdma_lib.sh"

readonly FAR_NQN=nqn.2026-01.org.example:far FAR_PORT=4430
readonly FAR="trtype:RDMA traddr:$address trsvcid:$FAR_PORT"

perf() { timeout "$PATIENCE_SECONDS" "$NVL_BUILD/bin/nvme_perf" --no-huge "$@"; }

check_nvme_perf() {
    local size
    step "nvme_perf"
    expect_match "$(perf -r "$FAR" --discover)" "^trtype:RDMA adrfam:IPv4 traddr:$address trsvcid:$FAR_PORT subnqn:$FAR_NQN$"
    expect_match "$(perf -r "$FAR" --identify --json)" '"trtype": "RDMA"' "$FAR_NQN"
    # In the capsule, by a key, and split. A queue of 4 entries has each command wait for a slot.
    for size in '512 -q 128 -d 600' '4k -q 8 -d 100 --io-queue-size 4' '36k -q 8 -d 40 -P 2' '1m -q 2 -d 6'; do
        # shellcheck disable=SC2086 # several flags
        expect_match "$(perf -r "$FAR" -w randrw -M 30 -t 50 --verify --force --json -o $size)" \
            '"verified": [1-9]' '"errors": 0' '"resets": 0'
    done
}

check_fio_engine() {
    step "the fio engine"
    cat >far.json <<END
{"subsystems": [{"subsystem": "bdev", "config": [{"method": "bdev_nvme_attach_controller", "params":
    {"name": "Far", "trtype": "rdma", "traddr": "$address", "trsvcid": "$FAR_PORT", "subnqn": "$FAR_NQN"}}]}]}
END
    run_fio --ioengine="$NVL_BUILD/fio/spdk_bdev" --spdk_json_conf=far.json --filename=Farn1 --iodepth=8 \
        --name=any --size=4m --bsrange=512-1m --name=small --offset=4m --size=256k --bssplit=512/60:4k/20:12k/20 \
        --name=large --stonewall --offset=6m --size=2m --bs=1m
    expect_match "$(<fio.log)" 'READ: .*io=2048KiB'
}

attach() { rpc bdev_nvme_attach_controller -b Far -t rdma -a "$address" -s "$FAR_PORT" -n "$FAR_NQN" "$@"; }

# These are polled, and jq is slow to start.
reads() { [[ $(rpc bdev_get_iostat -b Farn1) =~ num_read_ops\":\ ([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }
has_read_more() { (($(reads) > $1 + 20)); } # COUNT
wait_for_reads() { wait_until "the load reads" has_read_more "$(reads)"; }
far_is() { [[ $(rpc bdev_nvme_get_controllers) =~ $1 ]]; } # REGEX

export_again_over_tcp() { transport=tcp address=127.0.0.1 export_bdevs Farn1; }

start_load() { # SIZE
    "$NVL_BUILD/test/load" -p "$port" -n "$NQN" -V -y -c 2 -q 4 -r 50 -t 300 -s "$1" >load.json &
    load_pid=$!
}

stop_load() {
    kill -TERM "$load_pid"
    wait "$load_pid"
    expect_match "$(<load.json)" '"verified": [1-9]'
}

# Runs the two commands under verified I/O, which must wait in between and then go on.
check_outage() { # BREAK MEND
    wait_for_reads
    "$1"
    wait_until "the outage is seen" far_is '"resetting"'
    "$2"
    wait_until "the controller is back" far_is '"enabled"'
    wait_for_reads
}
