#!/bin/bash
# Linux's target is replaced through import_nvmet, under a host that stays connected and has its disks open.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly ROOT=/sys/kernel/config/nvmet
readonly SUBSYSTEM=$ROOT/subsystems/$NQN PORT=$ROOT/ports/1 HOST=$ROOT/hosts/$HOST_NQN
readonly NSIDS=(1 2 3 40)

add_namespace() { # NSID PATH BUFFERED [NGUID]
    local folder=$SUBSYSTEM/namespaces/$1
    mkdir "$folder"
    echo -n "$2" >"$folder/device_path"
    echo "$3" >"$folder/buffered_io"
    [[ -z ${4-} ]] || echo "$4" >"$folder/device_nguid"
    echo 1 >"$folder/enable"
}

start_kernel_target() {
    mkdir "$SUBSYSTEM" "$PORT" "$HOST" small
    truncate -s 4M file.img loop.img buffered.img ext4.img
    mkfs.ext4 -q -b 1024 -O ^has_journal ext4.img
    mount -o loop ext4.img small
    truncate -s 1M small/file.img
    buffered=$(losetup --find --show buffered.img)
    add_namespace 1 /tmp/file.img 1
    add_namespace 2 /tmp/small/file.img 0
    add_namespace 3 "$buffered" 1
    add_namespace 40 "$(losetup --find --show loop.img)" 0 0123456789abcdef0123456789abcdef
    echo 'Old array' >"$SUBSYSTEM/attr_model"
    echo 100 >"$SUBSYSTEM/attr_cntlid_min"
    echo 199 >"$SUBSYSTEM/attr_cntlid_max"
    ln -s "$HOST" "$SUBSYSTEM/allowed_hosts/"
    echo tcp >"$PORT/addr_trtype"
    echo ipv4 >"$PORT/addr_adrfam"
    echo "$address" >"$PORT/addr_traddr"
    echo "$port" >"$PORT/addr_trsvcid"
    ln -s "$SUBSYSTEM" "$PORT/subsystems/"
}

group() { # FOLDER NAME: every NAME_* attribute, as nvmetcli saves them
    local file comma=
    printf '"%s": {' "$2"
    for file in "$1/$2"_*; do
        printf '%s"%s": "%s"' "$comma" "${file##*/"$2"_}" "$(<"$file")"
        comma=,
    done
    echo '}'
}

# Debian 12 has no nvmetcli.
save_kernel_target() {
    local nsid folder comma=
    echo "{$(group "$ROOT" discovery), \"hosts\": [{\"nqn\": \"$HOST_NQN\", $(group "$HOST" dhchap)}],"
    echo "\"ports\": [{\"portid\": 1, $(group "$PORT" addr), $(group "$PORT" param), \"referrals\": [],"
    echo "\"ana_groups\": [{\"grpid\": 1, $(group "$PORT/ana_groups/1" ana)}], \"subsystems\": [\"$NQN\"]}],"
    echo "\"subsystems\": [{\"nqn\": \"$NQN\", \"allowed_hosts\": [\"$HOST_NQN\"], $(group "$SUBSYSTEM" attr),"
    echo "\"passthru\": [{$(group "$SUBSYSTEM/passthru" device)}], \"namespaces\": ["
    for nsid in "${NSIDS[@]}"; do
        folder=$SUBSYSTEM/namespaces/$nsid
        echo "$comma{\"nsid\": $nsid, \"enable\": $(<"$folder/enable"), \"ana_grpid\": $(<"$folder/ana_grpid"),"
        echo "$(group "$folder" ana), $(group "$folder" device), $(group "$folder" resv)}"
        comma=,
    done
    echo ']}]}'
}

clear_kernel_target() {
    rm "$PORT/subsystems/$NQN" "$SUBSYSTEM/allowed_hosts/$HOST_NQN"
    rmdir "$PORT" "$SUBSYSTEM"/namespaces/* "$SUBSYSTEM" "$HOST"
}

# The sequence number is new for each new block device, even under an old name.
describe_disks() {
    local disk file
    for disk in "${disks[@]}"; do
        for file in "/sys/block/${disk##*/}"/{diskseq,nsid,wwid,uuid,ngui[d],size,queue/logical_block_size}; do
            echo "$file:$(<"$file")"
        done
    done
    nvme id-ctrl "$controller" | grep -E '^(sn|mn|subnqn|cntlid) '
}

"$NVL_BUILD/bin/nvmf_tgt" >>"$TARGET_LOG" 2>&1 &
target_pid=$!
modprobe -a crc32c_generic nvmet-tcp loop ext4
mount -t configfs configfs /sys/kernel/config
start_kernel_target
save_kernel_target >nvmet.json

step "the import refuses disks that the kernel still serves, or that are mounted"
(
    sed "s|/tmp/file.img|/tmp/ext4.img|; s|/tmp/small/file.img|$(findmnt -no SOURCE small)|" nvmet.json >mounted.json
    expect_refusal "still serves $NQN" rpc -r 600 import_nvmet mounted.json
    expect_match "$refusal" "pass --block-size $buffered=4096" 'ext4.img is in use as /dev/loop' 'loop[0-9]+ is mounted'
    expect_equal "disks that are taken for mounted" "$(grep -cE 'is (mounted|in use)' <<<"$refusal")" 2
) &
refusal_pid=$!

step "the host writes through the kernel target"
connect --reconnect-delay 1 --nr-io-queues 1
disks=()
for nsid in "${NSIDS[@]}"; do
    disks+=("$(remote_disk "$nsid")")
    random_file "data$nsid" 64K
    write_file_at "${disks[-1]}" 8192 "data$nsid"
done
exec {held}<"${disks[0]}"
before=$(describe_disks)
expect_match "$before" 'block_size:4096' 'block_size:1024' 'block_size:512' 'nguid:01234567' 'Old array'
wait "$refusal_pid"

step "nvlane takes over, while a large write waits"
clear_kernel_target
wait_until "the host notices" not controller_is live
random_file late 1M
write_file_at "${disks[0]}" 1048576 late &
writer_pid=$!
rpc import_nvmet nvmet.json --block-size "$buffered=4096"
wait_until "the host is back" controller_is live
wait "$writer_pid"

step "the disks are the same"
for i in "${!NSIDS[@]}"; do expect_file_at "${disks[i]}" 8192 "data${NSIDS[i]}"; done
expect_file_at /tmp/file.img 1048576 late
expect_file_at "/dev/fd/$held" 1048576 late
after=$(describe_disks)
expect_match "$after" 'cntlid +: 0x64$'
expect_equal "what the host sees" "$after" "$before"
expect_match "$(nvme ana-log "$controller")" 'nnsids\s+:\s+4$' 'state\s+:\s+optimized'
# The end of the kernel target has filled the log with lost connections.
expect_equal "what the host complains of" "$(dmesg | grep -iE 'identifiers changed|I/O error|invalid|bogus' | grep nvme || :)" ''
disconnect
stop_target
