#!/bin/bash
# report.py drives Linux's initiator, against nvmf_tgt and against Linux's own target.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

controllers() { local all=(/sys/class/nvme/nvme*); echo "${#all[@]}"; }
runs_fio() { grep -qsx fio /proc/[0-9]*/comm; }

step "Linux's target, with a file as its disk"
modprobe -a nvme-tcp nvmet-tcp
random_file disk.img 4M
cp disk.img disk.before
subsystem=/sys/kernel/config/nvmet/subsystems/$NQN listener=/sys/kernel/config/nvmet/ports/1
mount -t configfs configfs /sys/kernel/config
mkdir "$subsystem" "$subsystem/namespaces/1" "$listener"
echo 1 >"$subsystem/attr_allow_any_host"
echo /tmp/disk.img >"$subsystem/namespaces/1/device_path"
echo 1 >"$subsystem/namespaces/1/buffered_io"
echo 1 >"$subsystem/namespaces/1/enable"
echo tcp >"$listener/addr_trtype"
echo ipv4 >"$listener/addr_adrfam"
echo "$address" >"$listener/addr_traddr"
echo "$port" >"$listener/addr_trsvcid"
ln -s "$subsystem" "$listener/subsystems/"

report=("$REPO/scripts/report.py" --bin "$NVL_BUILD/bin" --initiators kernel --no-page --rounds 1 --warm-up 0
    --existing "linux=$address:$port/$NQN")

step "both targets, and separate write queues"
"${report[@]}" --short -e latency,bulk-writer --seconds 0.5 -o "$SHARE/kernel"
expect_equal "the number of controllers left" "$(controllers)" 0
expect_match "$(dmesg)" 'mapped 2/0/0 default/read/poll' 'mapped 2/2/0 default/read/poll'
cmp disk.img disk.before || fail "the existing target was written to"

step "three connections for a core, and an interrupt under load"
mkfifo progress
"${report[@]}" -e adq --seconds 600 --without-nvlane --hostnqn "$HOST_NQN" 2>progress &
report_pid=$!
exec 3<progress
read -r -t 200 line <&3 # emulated Python starts slowly
expect_match "$line" '^2 runs of 600 s'
cat <&3 >&2 &
wait_until "three controllers are there" test -e /sys/class/nvme/nvme2
disk=$(remote_disk 1)
wait_until "fio runs" runs_fio
for path in /sys/class/nvme/nvme*/nvme*n1; do
    wait_until "${path##*/} carries I/O" has_done_more "$path" "$(completed_io "$path")"
done
expect_equal "the host's NQN" "$(</sys/class/nvme/nvme0/hostnqn)" "$HOST_NQN"
kill -INT "$report_pid"
status=0
wait "$report_pid" || status=$?
expect_equal "the exit status" "$status" 130
expect_equal "the number of controllers left" "$(controllers)" 0
[[ ! -e $disk ]] || fail "$disk is still there"
not runs_fio || fail "fio still runs"
