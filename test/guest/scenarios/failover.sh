#!/bin/bash
# Linux's native multipath over two gateways, while the first loses its way to a remote target and to a local
# block device. One subsystem has ANA, with all namespaces in one group. The other has none. The devices then
# return, and so does one under a mirror.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly FAR_NQN=nqn.2026-01.org.example:far PLAIN_NQN=nqn.2026-01.org.example:plain

call() { echo "{\"method\": \"$1\", \"params\": {$2}}"; } # METHOD PARAMETERS
as_file() { echo "{\"subsystems\": [{\"subsystem\": \"nvmf\", \"config\": [$(paste -sd,)]}]}"; }
listener() { call nvmf_subsystem_add_listener "\"nqn\": \"$1\", \"listen_address\": {\"trtype\": \"tcp\", \"traddr\": \"$address\", \"trsvcid\": \"$2\"}"; }
subsystem() { call nvmf_create_subsystem "\"nqn\": \"$1\", \"allow_any_host\": true${2:+, $2}"; }
namespace() { call nvmf_subsystem_add_ns "\"nqn\": \"$1\", \"namespace\": {\"bdev_name\": \"$2\"${3:+, $3}}"; }

far() {
    call nvmf_create_transport '"trtype": "tcp"'
    subsystem "$FAR_NQN"
    for name in One Two; do
        call bdev_malloc_create "\"name\": \"$name\", \"num_blocks\": 65536, \"block_size\": 512"
        namespace "$FAR_NQN" "$name"
    done
    listener "$FAR_NQN" 4430
    listener "$FAR_NQN" 4431
}

gateway() { # NUMBER KIND_OF_DISK DEVICE
    local ids="\"min_cntlid\": $((100 * $1 + 1)), \"max_cntlid\": $((100 * $1 + 99))"
    call bdev_nvme_attach_controller "\"name\": \"Far\", \"trtype\": \"tcp\", \"traddr\": \"$address\", \"trsvcid\": \"443$1\", \"subnqn\": \"$FAR_NQN\", \"fast_io_fail_timeout_sec\": 1"
    call "bdev_$2_create" "\"name\": \"Local\", \"filename\": \"$3\", \"shared\": true, \"uuid\": \"$HOST_ID\""
    call nvmf_create_transport '"trtype": "tcp"'
    subsystem "$NQN" "$ids, \"ana_reporting\": true"
    namespace "$NQN" Farn1 '"anagrpid": 1'
    namespace "$NQN" Local '"anagrpid": 1'
    listener "$NQN" "442$1"
    subsystem "$PLAIN_NQN" "$ids"
    namespace "$PLAIN_NQN" Farn2
    listener "$PLAIN_NQN" "442$1"
}

port_is_open() { grep -q ":$(printf %04X "$1") 00000000:0000 0A" /proc/net/tcp; } # PORT
has_devices() { compgen -G /dev/sdb; }
scsi_hosts() { printf '%s\n' /sys/bus/pseudo/devices/adapter*/host*; }
plug_in() { for host in $(scsi_hosts); do echo '- - -' >"/sys/class/scsi_host/${host##*/}/scan"; done; }
third_device() {
    local found
    found=$(compgen -G '/sys/bus/pseudo/devices/adapter2/host*/target*/*/block/sd*') && [[ -b /dev/${found##*/} ]] && echo "${found##*/}"
}
mirror_has() { [[ $(rpc bdev_raid_get_bdevs all | jq ".[0] | $1") == true ]]; } # JQ_CONDITION

# Controllers are numbered as they are made: 0 and 1 have ANA, 2 and 3 have none, and the even ones lead to the
# first gateway.
find_path() { grep -lx "$2" /sys/block/nvme*c"$1"n*/nsid /dev/null; }                        # CONTROLLER NSID
path_of() { dirname "$(find_path "$@")"; }                                                   # CONTROLLER NSID
path_is() { find_path "$1" "$2" && [[ $(<"$(path_of "$1" "$2")/ana_state") == "$3" ]]; }     # CONTROLLER NSID STATE

step "a remote target, and a SCSI disk with two devices"
modprobe sd_mod
modprobe scsi_debug add_host=2 dev_size_mb=8 delay=0
wait_until "there are two devices" has_devices
far | as_file >far.json
gateway 0 aio /dev/sda | as_file >gateway0.json
gateway 1 uring /dev/sdb | as_file >gateway1.json
start_target -m 0x2 -c far.json
wait_until "the far target serves" port_is_open 4431
for number in 0 1; do
    "$NVL_BUILD/bin/nvmf_tgt" -m 0x2 --no-rpc-server -c "gateway$number.json" >>"$TARGET_LOG" 2>&1 &
done
for nqn in "$NQN" "$PLAIN_NQN"; do
    for gateway_port in 4420 4421; do
        wait_until "the gateway serves" port_is_open "$gateway_port"
        port=$gateway_port fabrics connect -n "$nqn" -i 1 --reconnect-delay 1
    done
done
wait_until "there are second paths" path_is 1 2 optimized
wait_until "there are second paths" find_path 3 1
remote=$(remote_disk 1) local=$(remote_disk 2) plain=$(find_disk subsysnqn "$PLAIN_NQN" 1)
random_file data 256K
write_file_at "$local" 0 data

step "the first gateway loses the remote target under fio"
start_verifying "$remote" "$plain"
wait_for_io "$(path_of 0 1)"
wait_for_io "$(path_of 2 1)"
rpc nvmf_subsystem_remove_listener "$FAR_NQN" -t tcp -a "$address" -s 4430
wait_for_io "$(path_of 1 1)"
wait_until "the host knows which namespace is lost" path_is 0 1 inaccessible
path_is 0 2 optimized >/dev/null || fail "the healthy namespace of the group has lost its path"
wait_for_io "$(path_of 3 1)"

step "and finds it again"
rpc nvmf_subsystem_add_listener "$FAR_NQN" -t tcp -a "$address" -s 4430
wait_until "the path is back" path_is 0 1 optimized
controller=nvme2 wait_until "the host without ANA is let in again" controller_is live
stop_verifying

step "the device under an idle aio disk is removed"
echo 1 >/sys/block/sda/device/delete
wait_until "the host knows" path_is 0 2 inaccessible
expect_file_at "$local" 0 data
path_is 0 1 optimized >/dev/null || fail "the healthy namespace of the group has lost its path"
expect_equal "the I/O errors in the kernel's log" "$(dmesg | grep -E 'I/O error, dev nvme[0-9]+n' || :)" ""

step "and so is the one under a uring disk, just before a read"
echo 1 >/sys/block/sdb/device/delete
dd if="$local" of=/dev/null bs=4k count=1 iflag=direct status=none &
wait_until "the host knows" path_is 1 2 inaccessible
kill -0 $! || fail "the read has failed, and does not wait for a path"

step "both devices return, under other names"
reader=$!
plug_in
wait_until "the first path is back" path_is 0 2 optimized
wait_until "the second path is back" path_is 1 2 optimized
wait "$reader"
expect_file_at "$local" 0 data
disconnect
nvme disconnect -n "$PLAIN_NQN" >/dev/null

step "a mirror's member is unplugged, misses writes, and returns"
echo 1 >/sys/bus/pseudo/drivers/scsi_debug/add_host
wait_until "there is a third device" third_device
member=$(third_device)
rpc bdev_aio_create "/dev/$member" Scsi
rpc bdev_malloc_create -b Ram 8 512
rpc bdev_raid_create -n Mirror -r raid1 -b 'Scsi Ram' --superblock --force
wait_until "the mirror is whole" mirror_has '.degraded == false and .process == null'
echo 1 >"/sys/block/$member/device/delete"
rpc bdev_lvol_create_lvstore Mirror pool -c 65536 --force
wait_until "the mirror is degraded" mirror_has .degraded
plug_in
wait_until "the mirror is whole again" mirror_has '.degraded == false and .process == null'
rpc bdev_raid_start_scrub Mirror
wait_until "the scrub has ended" mirror_has '.scrub.state == "complete"'
mirror_has '.scrub.differing_blocks == 0' || fail "the members differ"
