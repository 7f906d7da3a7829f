#!/bin/bash
# The RDMA initiator and report.py against nvmf_tgt.
# shellcheck source-path=SCRIPTDIR source=../rdma_initiator_lib.sh
. "$(dirname "$0")/../rdma_initiator_lib.sh"

# A file, so that the data outlives the daemon.
truncate -s 8M far.img
cat >far-target.json <<END
{"subsystems": [
  {"subsystem": "bdev", "config": [
    {"method": "bdev_aio_create", "params": {"name": "Disk", "filename": "/tmp/far.img", "block_size": 512}}]},
  {"subsystem": "nvmf", "config": [
    {"method": "nvmf_create_transport", "params": {"trtype": "RDMA"}},
    {"method": "nvmf_create_subsystem", "params": {"nqn": "$FAR_NQN", "allow_any_host": true}},
    {"method": "nvmf_subsystem_add_ns", "params": {"nqn": "$FAR_NQN", "namespace":
      {"bdev_name": "Disk", "uuid": "6e766c61-6e65-4000-8000-000000000101"}}},
    {"method": "nvmf_subsystem_add_listener", "params": {"nqn": "$FAR_NQN", "listen_address":
      {"trtype": "RDMA", "traddr": "$address", "trsvcid": "$FAR_PORT"}}}]}]}
END

far_answers() { [[ $(perf -r "$FAR" --discover 2>&1) == *"subnqn:$FAR_NQN"* ]]; }

start_far() {
    "$NVL_BUILD/bin/nvmf_tgt" -m 0x2 -r /tmp/far.sock -c far-target.json >>"$TARGET_LOG" 2>&1 &
    far_pid=$!
    wait_until "the far target answers" far_answers
}

kill_far() {
    kill -KILL "$far_pid"
    wait "$far_pid" || :
}

start_far
check_nvme_perf
check_fio_engine

step "a bdev that is exported again"
start_target -m 0x1
attach --separate-write-queues
export_again_over_tcp
start_load 131072
wait_for_reads
stop_load

step "the target is killed under verified I/O"
start_load 4096
check_outage kill_far start_far
stop_load
stop_target
kill_far

step "two-way authentication"
start_target -m 0x1
(umask 077 && nvme gen-dhchap-key --nqn "$HOST_NQN" >host.key && nvme gen-dhchap-key --nqn "$NQN" >ctrlr.key)
for key in host ctrlr; do rpc keyring_file_add_key "$key" "/tmp/$key.key"; done
export_bdevs "$(rpc bdev_malloc_create 4 512)"
rpc nvmf_subsystem_add_host "$NQN" "$HOST_NQN" --dhchap-key host --dhchap-ctrlr-key ctrlr
attach_own=(rpc bdev_nvme_attach_controller -b Own -t rdma -a "$address" -s "$port" -n "$NQN" -q "$HOST_NQN")
expect_refusal 'rejects dhchap_key' "${attach_own[@]}" --dhchap-key ctrlr
"${attach_own[@]}" --dhchap-key host --dhchap-ctrlr-key ctrlr
expect_json "$(rpc nvmf_subsystem_get_qpairs "$NQN")" 'map(.auth.state) == ["completed", "completed"]'
rpc bdev_nvme_detach_controller Own
stop_target

step "report.py"
modprobe nvme-rdma
"$REPO/scripts/report.py" --transport rdma --address "$address" --bin "$NVL_BUILD/bin" --initiators nvme_perf,kernel \
    --short -e latency --rounds 1 --seconds 0.5 --warm-up 0 --no-page -o "$SHARE/report"
