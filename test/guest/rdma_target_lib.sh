# shellcheck shell=bash
# What the scenarios of the RDMA target share.
# shellcheck source=test/guest/rdma_lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/rdma_lib.sh"

readonly RAW_NQN=nqn.2016-06.io.spdk:raw

listen() { rpc nvmf_subsystem_add_listener "$1" -t "$transport" -a "${2-$address}" -s "$port"; } # NQN [ADDRESS]

# $NQN for Linux's host, and $RAW_NQN for the raw one. They do not listen yet.
make_subsystems() {
    rpc bdev_malloc_create -b Ram 32 512
    truncate -s 32M file.img
    rpc bdev_aio_create /tmp/file.img File 512
    rpc nvmf_create_subsystem "$NQN" -a
    rpc nvmf_subsystem_add_ns "$NQN" Ram
    rpc nvmf_subsystem_add_ns "$NQN" File
    rpc bdev_malloc_create -b Raw 4 512
    rpc bdev_malloc_create -b Below 4 512
    rpc bdev_delay_create -b Below -d Slow -r 300000 -t 300000 -w 300000 -n 300000
    rpc bdev_null_create Null 4 512
    rpc bdev_delay_create -b Null -d Slowest -r 10000000 -t 10000000 -w 0 -n 0
    rpc nvmf_create_subsystem "$RAW_NQN" -a
    rpc nvmf_subsystem_add_ns "$RAW_NQN" Raw
    rpc nvmf_subsystem_add_ns "$RAW_NQN" Slow
    rpc nvmf_subsystem_add_ns "$RAW_NQN" Slowest
} >/dev/null

raw_host() { "$NVL_BUILD/test/rdma_host" "$address" "$port" "$RAW_NQN" "$@"; } # CASE...

# Sets $load_pid. The load ends by itself when its connection does.
start_load() { # flood|trickle [ADDRESS]
    rm -f load.log
    "$NVL_BUILD/test/rdma_host" "${2-$address}" "$port" "$RAW_NQN" "$1" >load.log &
    # shellcheck disable=SC2034 # for the scenarios
    load_pid=$!
    wait_until "the $1 has begun" grep -qs begun load.log
}

sum_of() { rpc nvmf_get_stats | jq "[.poll_groups[] | $1] | add"; } # JQ_NUMBERS
connections() { sum_of '.current_admin_qpairs, .current_io_qpairs, .current_unassociated_qpairs'; }
connections_are() { (($(connections) == $1)); }
buffers_are() { (($(sum_of .buffers_in_use) == $1)); }

# The sockets keep some to receive into.
note_idle_buffers() { idle_buffers=$(sum_of .buffers_in_use); }

expect_nothing_held() { # CONNECTIONS
    wait_until "there are $1 connections" connections_are "$1"
    wait_until "every buffer is back" buffers_are "$idle_buffers"
}
