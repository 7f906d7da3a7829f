#!/bin/bash
# Linux's native multipath over two daemons, then reservations, Copy and a hidden namespace with nvme-cli,
# and Linux's reservation ioctls.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly OTHER_ID=6e766c61-6e65-4000-8000-000000000002
readonly OTHER_NQN=nqn.2014-08.org.nvmexpress:uuid:$OTHER_ID
readonly OWN_NQN=nqn.2016-06.io.spdk:own

configuration() { # PORT FIRST_CNTLID ANA_STATE
    cat <<EOF
{"subsystems": [{"subsystem": "nvmf", "config": [
  {"method": "bdev_aio_create", "params": {"name": "disk", "filename": "/tmp/disk.img", "block_size": 512, "shared": true}},
  {"method": "nvmf_create_transport", "params": {"trtype": "tcp"}},
  {"method": "nvmf_create_subsystem", "params": {"nqn": "$NQN", "allow_any_host": true, "ana_reporting": true,
    "min_cntlid": $2, "max_cntlid": $(($2 + 99))}},
  {"method": "nvmf_subsystem_add_ns", "params": {"nqn": "$NQN", "namespace": {"bdev_name": "disk"}}},
  {"method": "nvmf_subsystem_add_listener", "params": {"nqn": "$NQN", "ana_state": "$3",
    "listen_address": {"trtype": "tcp", "traddr": "$address", "trsvcid": "$1"}}}]}]}
EOF
}

# Controllers are numbered as they are made: nvme0 leads to the first daemon, and nvme1 to the second.
path_is() { [[ $(cat /sys/block/nvme*c"$1"n1/ana_state /dev/null) == "$2" ]]; } # CONTROLLER STATE
io_takes_path() { wait_for_io /sys/block/nvme*c"$1"n1; }                          # CONTROLLER

port_is_open() { grep -q ":$(printf %04X "$1") 00000000:0000 0A" /proc/net/tcp; } # PORT

set_state() { # STATE, of the first daemon
    step "the first path becomes $1"
    rpc nvmf_subsystem_listener_set_ana_state "$NQN" -t tcp -a "$address" -s "$port" -n "$1"
    wait_until "the host knows that the path is $1" path_is 0 "${1/_/-}"
}

step "two daemons on one file, and on one core, which leaves the other to the host"
truncate -s 32M disk.img
configuration 4420 1 optimized >first.json
configuration 4421 101 non_optimized >second.json
"$NVL_BUILD/bin/nvmf_tgt" -m 0x2 --no-rpc-server -c second.json >second.log 2>&1 &
second_pid=$!
start_target -m 0x2 -c first.json
rpc framework_wait_init >/dev/null
fabrics connect -n "$NQN" -i 1
wait_until "the second daemon serves" port_is_open 4421
port=4421 fabrics connect -n "$NQN" -i 1 --reconnect-delay 1
wait_until "there is a second path" path_is 1 non-optimized
disk=$(remote_disk 1)

step "changes of state under fio"
start_verifying "$disk"
io_takes_path 0
set_state inaccessible
io_takes_path 1
set_state optimized
io_takes_path 0

step "draining the first daemon"
expect_json "$(rpc nvmf_drain)" '.drained and .hosts_without_ana == []'
disk_io() { rpc bdev_get_iostat -b disk | jq '.bdevs[0] | .num_read_ops + .num_write_ops'; }
ceased=$(disk_io)
wait_until "the host knows" path_is 0 inaccessible
io_takes_path 1
expect_equal "the drained daemon's I/O" "$(disk_io)" "$ceased"
rpc nvmf_undrain
wait_until "the path is back" path_is 0 optimized
io_takes_path 0
expect_clean_kernel_log

step "the loss of the path in use"
set_state inaccessible
io_takes_path 1
kill -KILL "$second_pid"
wait "$second_pid" || :
set_state non_optimized
io_takes_path 0
stop_verifying
expect_equal "the I/O errors in the kernel's log" "$(dmesg | grep -E "I/O error, dev ${disk##*/}," || :)" ""
disconnect
forget_kernel_log

step "a namespace that one of two hosts sees"
rpc bdev_malloc_create -b Ram0 4 512 >/dev/null
rpc nvmf_create_subsystem "$OWN_NQN" -a
rpc nvmf_subsystem_add_ns "$OWN_NQN" Ram0 -i -p /tmp/ptpl.json >/dev/null
rpc nvmf_subsystem_add_listener "$OWN_NQN" -t tcp -a "$address" -s "$port"
rpc nvmf_subsystem_add_listener "$OWN_NQN" -t tcp -a "$address" -s 4422 # nvme-cli takes a port only once
fabrics connect -n "$OWN_NQN" -i 1
nvme connect -t tcp -a "$address" -s 4422 -n "$OWN_NQN" -i 1 --hostnqn "$OTHER_NQN" --hostid "$OTHER_ID"

controller_of() { # HOST_NQN
    local path
    path=$(grep -lx "$1" /sys/class/nvme/nvme*/hostnqn)
    path=${path%/*}
    echo "/dev/${path##*/}"
}

has_path() { compgen -G "/sys/class/nvme/${1##*/}/nvme*n*"; } # CONTROLLER

one=$(controller_of "$HOST_NQN") two=$(controller_of "$OTHER_NQN")
rpc nvmf_ns_add_host "$OWN_NQN" 1 "$HOST_NQN"
wait_until "the first host sees it" has_path "$one"
expect_equal "the second host's namespaces" "$(nvme list-ns "$two")" ""

step "Copy"
wait_until "it has a block device" find_disk subsysnqn "$OWN_NQN" 1
disk=$(find_disk subsysnqn "$OWN_NQN" 1)
random_file data 192K
write_file_at "$disk" 0 data
nvme copy "$disk" --sdlba=4096 --slbs=0,8 --blocks=7,375
expect_file_at "$disk" $((4096 * 512)) data

# Through a controller's own device, since the block device would choose between the two hosts.
write_as() { nvme io-passthru "$1" -n 1 --opcode 1 --write --data-len 512 --input-file data; } # CONTROLLER

step "reservations"
rpc nvmf_ns_add_host "$OWN_NQN" 1 "$OTHER_NQN"
wait_until "the second host sees it" has_path "$two"
nvme resv-register "$one" -n 1 --nrkey 161 --rrega 0 --cptpl 3
nvme resv-register "$two" -n 1 --nrkey 178 --rrega 0
nvme resv-acquire "$one" -n 1 --crkey 161 --rtype 1 --racqa 0
write_as "$one"
expect_refusal 'Reservation Conflict' write_as "$two"
nvme resv-acquire "$two" -n 1 --crkey 178 --prkey 161 --rtype 1 --racqa 2
write_as "$two"
expect_refusal 'Reservation Conflict' write_as "$one"
expect_match "$(nvme resv-notif-log "$one")" 'Log Page Type\s+: 1 ' # nvme-cli 2.3 gives it a wrong name
expect_json "$(nvme resv-report "$one" -n 1 --eds --numd 63 -o json)" \
    '.rtype == 1 and .regctl == 1 and .ptpls == 1 and .regctlext[0].rkey == 178'
expect_json "$(<ptpl.json)" ".holder_uuid == \"$OTHER_ID\""
nvme resv-release "$two" -n 1 --crkey 178 --rtype 1 --rrela 0
write_as "$one"

step "hiding it again"
rpc nvmf_ns_remove_host "$OWN_NQN" 1 "$OTHER_NQN"
wait_until "the second host has dropped it" not has_path "$two"

pr_gives() { expect_equal "the outcome of ${*:2}" "$("$REPO/test/guest/pr-ioctl" "$disk" "${@:2}")" "$1"; } # OUTCOME CALL FIELD...
expect_saved() { expect_json "$(<ptpl.json)" "[.rtype, .crkey, .registrants[].rkey] == [$1]"; } # TYPE,HOLDER,KEYS

# The second host cannot see the namespace now, so the block device is the first one's. Key 178 is still there.
step "Linux's reservation ioctls"
readonly IGNORE_KEY=1
pr_gives conflict reserve 1 1
pr_gives ok register 0 1
pr_gives conflict register 0 2
pr_gives ok register 0 2 "$IGNORE_KEY"
pr_gives ok register 2 3
pr_gives ok reserve 3 2
expect_saved 2,3,178,3
pr_gives ok release 3 2
pr_gives ok reserve 3 1
pr_gives ok preempt 3 3 3
expect_saved 3,3,178,3
pr_gives ok register 3 0
pr_gives ok register 0 0 "$IGNORE_KEY"
expect_saved 0,0,178
pr_gives 'Invalid argument' clear 0
pr_gives ok register 0 4
pr_gives ok reserve 4 1
pr_gives ok preempt_abort 4 178 1
expect_saved 1,4,4
pr_gives ok clear 4
expect_saved 0,0

step "without a state file, a lasting disk needs a ptpl_file"
truncate -s 4M lasting.img
rpc bdev_aio_create /tmp/lasting.img Lasting 512 >/dev/null
rpc nvmf_subsystem_add_ns "$OWN_NQN" Lasting >/dev/null
wait_until "it has a block device" find_disk subsysnqn "$OWN_NQN" 2
disk=$(find_disk subsysnqn "$OWN_NQN" 2)
pr_gives 'Invalid argument' register 0 1
wait_until "the log says what to do" grep 'namespace 2 persist.*--state-file.*ptpl_file' "$TARGET_LOG"
nvme disconnect -n "$OWN_NQN" >/dev/null
stop_target
