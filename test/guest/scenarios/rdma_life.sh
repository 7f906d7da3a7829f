#!/bin/bash
# Listeners, devices that come and go, restarts, and limits.
# shellcheck source-path=SCRIPTDIR source=../rdma_target_lib.sh
. "$(dirname "$0")/../rdma_target_lib.sh"

readonly IPV6=fd00:4420::1
second=$(rdma_address 1)

start() { start_target -m 0x3 --state-file /tmp/state.json; }
cpu_ticks() { awk '{ print $14 + $15 }' "/proc/$target_pid/stat"; }

sleeps() { # for most of a second; one spinning reactor would take at least 50 ticks
    local before
    before=$(cpu_ticks)
    sleep 1
    (($(cpu_ticks) - before <= 5))
}

is_discovered() { fabrics discover -o json 2>/dev/null | jq -e ".records[] | select($1)"; } # JQ_CONDITION

# The others are those of Linux's TCP host and of a trickle on the first device.
replace_device() {
    local port
    timeout "$PATIENCE_SECONDS" rdma link delete rxe1
    wait_until "only the other connections are left" connections_are 5
    add_rdma_device 1
    for port in 4420 4421; do
        address=$second wait_until "port $port is back" is_discovered ".trsvcid == \"$port\""
    done
}

as_user() { # LOCKED_KIB FLAG...
    prlimit --memlock=$(($1 * 1024)) setpriv --reuid 1000 --regid 1000 --clear-groups \
        timeout "$PATIENCE_SECONDS" "$NVL_BUILD/bin/nvmf_tgt" -r /tmp/user/rpc.sock "${@:2}"
}

step "one subsystem on TCP and RDMA"
modprobe -a nvme-tcp nvme-rdma
add_rdma_link 1
ip address add "$IPV6/64" dev roce0 nodad
start
note_idle_buffers
rpc nvmf_create_transport -t rdma --data-timeout-sec 5 --max-srq-depth 16 --no-wr-batching --in-capsule-data-size 0 --num-cqe 1
rpc nvmf_create_transport -t tcp
make_subsystems
listen "$NQN"
transport=tcp listen "$NQN"
for over in rdma tcp; do
    expect_json "$(transport=$over fabrics discover -o json)" "[.records[] | select(.subnqn == \"$NQN\")] |
        (map(.trtype) | sort) == [\"rdma\", \"tcp\"] and all(.traddr == \"$address\" and .trsvcid == \"$port\") and
        any(.rdma_qptype == \"connected\" and .rdma_cms == \"rdma-cm\")"
done
random_file payload 256K
connect --nr-io-queues=2
write_file_at "$(remote_disk 1)" 4096 payload

step "an idle target sleeps, and wakes"
wait_until "the target sleeps" sleeps
expect_file_at "$(remote_disk 1)" 4096 payload
disconnect
transport=tcp connect --nr-io-queues=2 --reconnect-delay=1 --keep-alive-tmo=60
disk=$(remote_disk 1)
expect_file_at "$disk" 4096 payload

step "IPv6 and wildcards"
listen "$RAW_NQN" "$IPV6"
address=$IPV6 raw_host invalidation
address=$IPV6 is_discovered ".subnqn == \"$RAW_NQN\" and .adrfam == \"ipv6\" and .traddr == \"$IPV6\"" >/dev/null
for any in 0.0.0.0 ::; do port=4421 listen "$RAW_NQN" "$any"; done
for one in "$address" "$second" "$IPV6"; do address=$one port=4421 raw_host invalidation; done
address=$second port=4421 is_discovered ".trsvcid == \"4421\" and .traddr == \"$second\"" >/dev/null
expect_refusal 198.18.99.1 listen "$RAW_NQN" 198.18.99.1
expect_refusal "'rdma link' shows" listen "$RAW_NQN" 127.0.0.2
forget_kernel_log

step "a link goes down under load"
listen "$RAW_NQN"
listen "$RAW_NQN" "$second"
start_load trickle
bystander_pid=$load_pid
start_load flood "$second"
ip link set roce1 down
wait_until "its I/O queue has ended" not connections_are 7
kill -KILL "$load_pid" 2>/dev/null || :
wait "$load_pid" 2>/dev/null || :
ip link set roce1 up
replace_device # soft-RoCE's own management queue has failed for good

step "a device goes and comes back under load"
start_verifying "$disk"
wait_for_io "$disk"
start_load flood "$second"
replace_device
wait "$load_pid"
wait_for_io "$disk"
stop_verifying
kill -0 "$bystander_pid" || fail "the other device's connection has ended"
expect_clean_kernel_log_but 'Connect rejected|rdma connection establishment failed|resolution|CM error'

step "an upgrade under load ends only RDMA's connections, and its listeners come back"
start_load flood "$second"
expect_json "$(rpc framework_upgrade)" \
    ".closed_count == 4 and all(.closed[]; .trtype == \"RDMA\" and .nqn == \"$RAW_NQN\")"
wait "$load_pid" "$bystander_pid"
expect_json "$(rpc framework_get_waiting)" 'length == 0'
address=$second port=4421 raw_host invalidation
dd if="$disk" of=/dev/null bs=4096 count=1 iflag=direct status=none
expect_clean_kernel_log
start_load trickle
bystander_pid=$load_pid

step "SIGTERM under load, and the state file"
saved=$(rpc save_config)
expect_json "$saved" 'any(.. | objects; .trtype == "RDMA" and .max_srq_depth == 16)'
start_load flood "$second"
stop_target
wait "$load_pid" "$bystander_pid"
start
expect_equal "the configuration" "$(rpc save_config)" "$saved"
address=$second raw_host invalidation
disconnect
expect_nothing_held 0
stop_target

step "the saved configuration, and an ordinary user who may lock too little"
echo "$saved" >saved.json
"$NVL_BUILD/bin/nvmf_tgt" --check-config saved.json
install -d -o 1000 user
chmod 666 file.img
expect_refusal 'locked-memory limit is 64 KiB; raise it with ulimit -l' as_user 64 -c saved.json
jq '(.. | objects | select(has("no_srq")).no_srq) = true' saved.json >no-srq.json
as_user 64 -c no-srq.json &>user.log &
wait_until "it listens" grep -q "listening on $second" user.log
expect_refusal 'rejected with status 6' raw_host invalidation
expect_match "$(<user.log)" 'locked-memory limit is 64 KiB'
kill -TERM "$(<"/proc/$!/task/$!/children")"
wait $!

step "strangers in discovery give way to an allowed host"
start_target
rpc nvmf_create_transport -t rdma --max-connections 2
rpc bdev_malloc_create -b Small 4 512
rpc nvmf_create_subsystem "$NQN"
rpc nvmf_subsystem_add_ns "$NQN" Small
rpc nvmf_subsystem_add_host "$NQN" "$HOST_NQN"
listen "$NQN"
for number in 8 9; do
    stranger=${HOST_ID%?}$number
    echo "transport=rdma,traddr=$address,trsvcid=$port,nqn=nqn.2014-08.org.nvmexpress.discovery,ctrl_loss_tmo=0,keep_alive_tmo=3600,hostid=$stranger,hostnqn=${HOST_NQN%:*}:$stranger" >/dev/nvme-fabrics
done
wait_until "they have every connection" connections_are 2
connect --nr-io-queues=1
write_file_at "$(remote_disk 1)" 0 payload
disconnect
stop_target

step "import_nvmet"
start_target
jq -n --arg nqn "$NQN" --arg address "$address" '{
    ports: [{portid: 1, subsystems: [$nqn],
             addr: {trtype: "rdma", adrfam: "ipv4", traddr: $address, trsvcid: "4420", tsas: "connected"}}],
    subsystems: [{nqn: $nqn, attr: {allow_any_host: "1", serial: "1234"}, namespaces: [
        {nsid: 1, enable: 1, device: {path: "/tmp/file.img", uuid: "01234567-89ab-cdef-0123-456789abcdef"}}]}]
}' >nvmet.json
rpc import_nvmet nvmet.json
connect --nr-io-queues=1
write_file_at "$(remote_disk 1)" 8192 payload
cmp --bytes 262144 --ignore-initial 8192:0 file.img payload
disconnect

step "a device that only a wildcard has used goes, and then the last one"
port=4421 listen "$NQN" 0.0.0.0
address=$second port=4421 is_discovered '.trsvcid == "4421"' >/dev/null
wait_until "no connection is left" connections_are 0
for device in rxe1 rxe0; do timeout -s KILL "$PATIENCE_SECONDS" rdma link delete "$device"; done
add_rdma_device 0
wait_until "the listener is back" is_discovered '.trsvcid == "4420"'
stop_target
