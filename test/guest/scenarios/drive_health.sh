#!/bin/bash
# A drive's health as Linux's driver and as nvlane see it, and a namespace that changes through the other port.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

readonly OTHER_PORT=0000:00:1c.0 METRICS_PORT=9420 SPARE=1 RELIABILITY=4

has_controller() { [[ $(cat "/sys/bus/pci/devices/$1"/nvme/*/state /dev/null) == live ]]; } # PCI_ADDRESS

controller_at() { # PCI_ADDRESS
    wait_until "Linux drives $1" has_controller "$1"
    echo "/dev/$(ls "/sys/bus/pci/devices/$1/nvme")"
}

set_warnings() {
    qmp qom-set "{\"path\": \"/machine/peripheral/nvme0\", \"property\": \"smart_critical_warning\", \"value\": $1}"
}

# In the terms of SPDK's result. Some versions of nvme-cli give the counters as text.
smart_log() { # CONTROLLER
    nvme smart-log "$1" -o json | jq -S 'map_values(tonumber) | {
        critical_warning, temperature_celsius: (.temperature - 273), available_spare_percentage: .avail_spare,
        available_spare_threshold_percentage: .spare_thresh, percentage_used: .percent_used,
        data_units_read, data_units_written, host_read_commands, host_write_commands, controller_busy_time,
        power_cycles, power_on_hours, unsafe_shutdowns, media_errors, num_err_log_entries,
        warning_temperature_time_minutes: .warning_temp_time,
        critical_composite_temperature_time_minutes: .critical_comp_time}'
}

identity() { # CONTROLLER
    nvme id-ctrl "$1" -o json |
        jq -S '{model_number: .mn, serial_number: .sn, firmware_revision: .fr} | map_values(sub(" +$"; ""))'
}

# Linux passes a health event on as a uevent.
record_uevents() {
    # shellcheck disable=SC2016 # Perl's variables
    perl -e 'socket(my $s, 16, 2, 15) or die; bind($s, pack("SSLL", 16, 0, 0, 1)) or die; $| = 1; print "ready\n";
        while (sysread($s, my $text, 8192)) { $text =~ tr/\0/ /; print "$text\n" }' >uevents &
    wait_until "uevents are recorded" grep -qs ready uevents
}

metrics() {
    local socket
    exec {socket}<>"/dev/tcp/127.0.0.1/$METRICS_PORT"
    printf 'GET /metrics HTTP/1.0\r\n\r\n' >&"$socket"
    cat <&"$socket"
}

step "what Linux's driver reports"
modprobe nvme
ours=$(controller_at "$(drive 1)") other=$(controller_at "$OTHER_PORT")
random_file data 1M
write_file_at "$(local_disk 1)" 0 data
set_warnings "$SPARE"
cntlid=$(<"/sys/class/nvme/${ours##*/}/cntlid")
linux_identity=$(identity "$ours")
linux_log=$(smart_log "$ours")
expect_json "$linux_log" '.temperature_celsius == 50 and .critical_warning == 1 and .data_units_written > 0'

step "nvlane reports the same"
HUGEMEM=0 PCI_ALLOWED=$(drive 1) "$SETUP"
start_target --metrics "127.0.0.1:$METRICS_PORT" --wait-for-rpc
rpc nvmf_set_config --passthru-identify-ctrlr
rpc framework_start_init
rpc bdev_nvme_attach_controller -b Nvme0 -t pcie -a "$(drive 1)"
wait_until "the warning is logged" grep -q 'critical warning: its spare capacity' "$TARGET_LOG"
info=$(rpc bdev_nvme_get_controller_health_info -c Nvme0)
# nvlane may have looked at the disks since. QEMU counts the reads of both ports together.
expected=$(jq -s '.[0] + .[1] + (.[2] | {data_units_read, host_read_commands})' \
    <<<"$linux_identity $linux_log $(smart_log "$other")")
expect_json "[$info, $expected]" '.[0] == .[0] + .[1] and (.[1] | length == 20) and .[0].firmware_slots[0].active'

step "a Linux host sees it through a stacked disk"
rpc bdev_delay_create -b Nvme0n1 -d Slow -r 0 -t 0 -w 0 -n 0
export_bdevs Slow Nvme0n2
connect --keep-alive-tmo=120 # the target is stopped for a while below
expect_json "[$(smart_log "$controller"), $linux_log]" \
    'map({critical_warning, temperature_celsius, available_spare_percentage, percentage_used}) | .[0] == .[1]'
expect_equal "the identity that is passed through" "$(identity "$controller")" "$linux_identity"

step "a new warning reaches the host, the log and the metrics"
record_uevents
nvme set-feature "$controller" -f 0xb -v $((0x100 | RELIABILITY)) >/dev/null
began=$SECONDS
set_warnings $((SPARE | RELIABILITY))
wait_until "the host has the event" grep -q 'NVME_AEN=0x020001' uevents
echo "that took $((SECONDS - began)) s"
expect_json "$(smart_log "$controller")" '.critical_warning == 5'
wait_until "the warning is logged" grep -q 'critical warning: its reliability is degraded' "$TARGET_LOG"
expect_match "$(metrics)" '^nvlane_drive_critical_warning\{drive="Nvme0",.*"reliability"\} 1$' \
    '^nvlane_drive_temperature_celsius\{.*\} 50$' '^nvlane_drive_available_spare_ratio\{.*\} 0.00$'

step "namespace 2 gets larger blocks through the other port"
disk=$(remote_disk 1) changed=$(remote_disk 2)
kill -STOP "$target_pid" # so that it never sees the namespace missing
nvme detach-ns "$other" -n 2 -c "$cntlid"
nvme format "$other" -n 2 --lbaf 4 --force
nvme attach-ns "$other" -n 2 -c "$cntlid"
writes=$(smart_log "$other" | jq .host_write_commands)
nvme io-passthru "$changed" -n 2 --opcode 1 --write --data-len 512 --input-file data &>write.log &
kill -CONT "$target_pid"
wait_until "the change is logged" grep -q 'namespace 2 is gone, or has other' "$TARGET_LOG"
expect_file_at "$disk" 0 data
rpc nvmf_subsystem_remove_ns "$NQN" 2
if wait $!; then fail "the write succeeded: $(<write.log)"; fi
expect_json "$(smart_log "$other")" ".host_write_commands == $writes"
expect_json "$(rpc bdev_nvme_get_controllers)" '.[0].ctrlrs[0] | .state == "enabled" and .resets == 0'

disconnect
stop_target
