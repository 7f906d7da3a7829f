#!/bin/bash
# Linux's host authenticates to nvmf_tgt, and nvmf_tgt's initiator to Linux's target.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly FAR_NQN=nqn.2026-01.org.example:linux FAR_PORT=4430 NVMET=/sys/kernel/config/nvmet
readonly SUBSYSTEM=$NVMET/subsystems/$FAR_NQN PORT=$NVMET/ports/1 HOST=$NVMET/hosts/$HOST_NQN

make_key() { # NAME TRANSFORM LENGTH
    (umask 077 && nvme gen-dhchap-key --hmac "$2" --key-length "$3" --nqn "$HOST_NQN" >"$1")
}

# Linux's arithmetic takes seconds under emulation. Hence the long timeouts, and no group above ffdhe2048.
start_with() { # DIGEST GROUP
    start_target -m 0x1 --wait-for-rpc
    rpc nvmf_set_config --dhchap-digests "$1" --dhchap-dhgroups "$2"
    rpc framework_start_init
    for key in host ctrlr new; do rpc keyring_file_add_key "$key" "/tmp/$key"; done
    rpc nvmf_create_transport -t tcp --handshake-timeout-sec 120
    rpc nvmf_create_subsystem "$NQN" -a
    rpc nvmf_subsystem_add_listener "$NQN" -t tcp -a "$address" -s "$port"
    rpc nvmf_subsystem_add_host "$NQN" "$HOST_NQN" --dhchap-key host --dhchap-ctrlr-key ctrlr
}

connect_with() { # [KEY [CTRLR_KEY]]
    connect -i 1 --keep-alive-tmo 120 ${1+--dhchap-secret "$(<"$1")"} ${2+--dhchap-ctrl-secret "$(<"$2")"}
}

logged() { [[ $(dmesg) == *"$1"* ]]; } # TEXT

expect_io() {
    local disk
    disk=$(remote_disk 1)
    random_file data 64k
    write_file_at "$disk" 0 data
    expect_file_at "$disk" 0 data
}

start_far() {
    mount -t configfs configfs /sys/kernel/config
    mkdir "$SUBSYSTEM" "$SUBSYSTEM/namespaces/1" "$PORT" "$HOST"
    truncate -s 2M far.img
    echo -n /tmp/far.img >"$SUBSYSTEM/namespaces/1/device_path"
    echo 1 >"$SUBSYSTEM/namespaces/1/buffered_io"
    echo 1 >"$SUBSYSTEM/namespaces/1/enable"
    cat host >"$HOST/dhchap_key"
    cat ctrlr >"$HOST/dhchap_ctrl_key"
    ln -s "$HOST" "$SUBSYSTEM/allowed_hosts/"
    echo tcp >"$PORT/addr_trtype"
    echo ipv4 >"$PORT/addr_adrfam"
    echo "$address" >"$PORT/addr_traddr"
    echo "$FAR_PORT" >"$PORT/addr_trsvcid"
    ln -s "$SUBSYSTEM" "$PORT/subsystems/"
}

attach() {
    rpc bdev_nvme_attach_controller -b Far -t tcp -a "$address" -s "$FAR_PORT" -n "$FAR_NQN" -q "$HOST_NQN" \
        --fabrics-timeout 60000000 "$@"
}

modprobe -a nvme-tcp nvmet-tcp sha512_generic
make_key host 1 32
make_key ctrlr 3 64
make_key new 0 48

step "one-way, with no group; missing and wrong keys"
start_with sha256 null
expect_refusal . connect_with
expect_refusal . connect_with new
expect_refusal . connect_with host new
expect_match "$(<"$TARGET_LOG")" "$HOST_NQN.*may lack its key" "$HOST_NQN.*does not match dhchap_key" \
    "$HOST_NQN.*rejects dhchap_ctrlr_key"

step "the initiator against Linux's target"
start_far
rpc bdev_nvme_set_options --keep-alive-timeout-ms 0
expect_refusal 'give the dhchap_key' attach
expect_refusal 'rejects dhchap_key' attach --dhchap-key new
expect_refusal 'does not match dhchap_ctrlr_key' attach --dhchap-key host --dhchap-ctrlr-key new
attach --dhchap-key host
cat new >"$HOST/dhchap_key"
rpc bdev_nvme_set_keys Far --dhchap-key new --dhchap-ctrlr-key ctrlr
echo 'hmac(sha384)' >"$HOST/dhchap_hash"
echo ffdhe2048 >"$HOST/dhchap_dhgroup"
rpc bdev_nvme_reset_controller Far

step "through both"
rpc nvmf_subsystem_add_ns "$NQN" Farn1
forget_kernel_log
connect_with host
logged 'authenticated with hash hmac(sha256) dhgroup null'
expect_io
cmp -n 65536 data far.img
disconnect
stop_target

step "two-way"
start_with sha512 ffdhe2048
rpc nvmf_subsystem_add_ns "$NQN" "$(rpc bdev_malloc_create 4 512)"
forget_kernel_log
connect_with host ctrlr
expect_match "$(dmesg)" 'hmac\(sha512\) dhgroup ffdhe2048' 'controller authenticated'

step "again, with a new key"
expect_clean_kernel_log
rpc nvmf_subsystem_set_keys "$NQN" "$HOST_NQN" --dhchap-key new --dhchap-ctrlr-key ctrlr
echo -n "$(<new)" >"/sys/class/nvme/${controller##*/}/dhchap_secret"
wait_until "the host has authenticated again" logged 'controller authenticated'
expect_io
expect_clean_kernel_log
disconnect
stop_target
step "all is well"
