#!/bin/bash
# The figures of docs/rdma.md: counts and sizes, from one reactor under Linux's host over soft-RoCE in the guest.
repo=$(realpath "$(dirname "$0")/../..")
[[ -d /run/vm-run ]] || exec "$repo/test/guest/vm-run" --mem 3072 --timeout 900 --expose "$repo" -- \
    env PATH=/usr/sbin:/usr/bin:/sbin:/bin bash "$repo/test/bench/rdma.sh"
# shellcheck source-path=SCRIPTDIR source=../guest/rdma_lib.sh
. "$repo/test/guest/rdma_lib.sh"

readonly CONTROLLERS=12 QUEUES=5 # an admin queue of 32 and four I/O queues of 128

counters() { rpc nvmf_get_stats | jq '.poll_groups[0].transports[0].devices[0]'; }
resident_kib() { awk -v key="${1-VmRSS}:" '$1 == key { print $2 }' "/proc/$target_pid/status"; } # [KEY]
for_each() { echo "$((($(resident_kib "$1") - $2) / (CONTROLLERS * QUEUES))) KiB"; }             # KEY BEFORE

serve() { # [TRANSPORT_OPTION...]
    start_target -m 0x1
    rpc bdev_null_create Null 1024 4096
    rpc nvmf_create_subsystem "$NQN" -a
    rpc nvmf_subsystem_add_ns "$NQN" Null
    rpc nvmf_create_transport -t rdma "$@"
    before_listening=$(resident_kib)
    rpc nvmf_subsystem_add_listener "$NQN" -t rdma -a "$address" -s "$port"
} >/dev/null

count_calls() { # DISK PATTERN SIZE DEPTH COMMANDS
    local before
    before=$(counters)
    fio --name=job --thread --filename="$1" --direct=1 --ioengine=libaio --rw="rand$2" --bs="$3" --iodepth="$4" \
        --number_ios="$5" --output=/dev/null
    counters | jq -r --argjson before "$before" --arg name "$3 $2, depth $4" '
        with_entries(select(.value | type == "number") | .value -= $before[.key]) | .requests as $commands |
        [.send_doorbell_updates, .recv_doorbell_updates, .polls - .idle_polls, .notification_requests,
         .total_send_wrs, .completions] | "| \($name) | \(map(. / $commands * 100 | round / 100) | join(" | ")) |"'
}

measure_memory() { # NAME [TRANSPORT_OPTION...]
    local listening all mapped i
    serve "${@:2}"
    listening=$(resident_kib)
    for ((i = 0; i <= CONTROLLERS; i++)); do
        # nvme-cli makes no second controller at one address.
        echo "transport=rdma,traddr=$address,nqn=$NQN,duplicate_connect,nr_io_queues=2,nr_write_queues=2" >/dev/nvme-fabrics
        ((i)) || all=$(resident_kib) mapped=$(resident_kib RssFile)
    done
    echo "| $1 | $((listening - before_listening)) KiB | $(for_each VmRSS "$all") | $(for_each RssFile "$mapped") |"
    disconnect
    stop_target
}

serve
connect --nr-io-queues=1
disk=$(remote_disk 1)
echo "| Per command | ibv_post_send | ibv_post_srq_recv | ibv_poll_cq, not empty | ibv_req_notify_cq | Sends | Completions |"
for depth in 1 128; do
    count_calls "$disk" read 4k "$depth" 4000
    count_calls "$disk" write 4k "$depth" 4000
    count_calls "$disk" write 16k "$depth" 2000
done
disconnect
stop_target

echo "| Resident memory | For the first listener | For each connection | Of that, the device's queues |"
measure_memory "Shared receive queue"
measure_memory no_srq --no-srq
