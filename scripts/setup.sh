#!/bin/bash
# Prepare this machine for serving PCIe NVMe drives, or undo that.
#
# Usage: [VARIABLE=VALUE...] scripts/setup.sh [config|status|reset|help]
#   config   reserve hugepages and bind the drives that are not in use to vfio-pci (default)
#   status   show the hugepages and the drives; needs no root
#   reset    give the drives back to the nvme driver and restore the earlier hugepage count
#
#   HUGEMEM       MiB of hugepages (default 2048; less if the machine cannot spare that)
#   NRHUGE        the same as a number of pages; HUGEMEM wins if both are set
#   PCI_ALLOWED   touch only these drives: "0000:b3:00.0 0000:b4:00.0", or "none"
#   PCI_BLOCKED   never touch these drives
#   TARGET_USER   make this user the owner of the drives' /dev/vfio nodes
#   DRIVER_OVERRIDE  uio_pci_generic also takes drives without an IOMMU, which can then write to any memory
set -euo pipefail
shopt -s nullglob extglob
export LC_ALL=C PATH=$PATH:/usr/sbin:/sbin

readonly PCI=/sys/bus/pci/devices NODES=/sys/devices/system/node
readonly NVME_CLASS=0x010802 UIO=uio_pci_generic
readonly DEFAULT_HUGEMEM_MIB=2048 MIN_SPARE_MIB=768
# Under /run, because a reboot forgets the reservation too.
readonly STATE=/run/nvlane-setup

exit_status=0
die() { echo "setup.sh: $*" >&2; exit 1; }
# Reports a failure and lets the other drives have their turn.
complain() { echo "setup.sh: $*" >&2; exit_status=1; }
usage() { sed -n '2,/^set /s/^# \?//p' "${BASH_SOURCE[0]}"; }

# Bounded, because a write to "unbind" waits for the driver.
write_sysfs() { # FILE VALUE
    timeout -k 5 120 tee "$1" <<<"$2" >/dev/null
}

# ---- Settings

# Stores the addresses of a list variable, spelled as in sysfs, in an associative array.
parse_addresses() { # VARIABLE ARRAY
    local -n into=$2
    local list=${!1-} words word address
    read -ra words <<<"${list//[,$'\n\r']/ }"
    for word in "${words[@]}"; do
        address=${word,,}
        [[ $address != none ]] || continue
        [[ $address == *:*:* ]] || address=0000:$address
        [[ $address =~ ^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$ ]] ||
            die "$1 holds ${word@Q}, which is not a PCI address such as 0000:b3:00.0"
        # shellcheck disable=SC2004,SC2034 # a reference to an associative array
        into[$address]=1
    done
}

read_selection() {
    local address
    declare -gA allowed=() blocked=()
    parse_addresses PCI_ALLOWED allowed
    parse_addresses PCI_BLOCKED blocked
    # A typing error in PCI_BLOCKED would expose the very drive that it was meant to protect.
    for address in "${!blocked[@]}"; do
        [[ -e $PCI/$address ]] ||
            die "PCI_BLOCKED names $address, but there is no such device; see 'setup.sh status'"
    done
    for address in "${!allowed[@]}"; do
        is_drive "$address" ||
            complain "PCI_ALLOWED names $address, but no NVMe drive is there; see 'setup.sh status'"
    done
}

check_config_settings() {
    [[ ${HUGEMEM:-0} =~ ^[0-9]{1,9}$ ]] || die "HUGEMEM is ${HUGEMEM@Q}; give MiB, such as HUGEMEM=4096"
    [[ ${NRHUGE:-0} =~ ^[0-9]{1,9}$ ]] || die "NRHUGE is ${NRHUGE@Q}; give pages, such as NRHUGE=1024"
    [[ -z ${TARGET_USER-} ]] || id -u -- "$TARGET_USER" &>/dev/null ||
        die "TARGET_USER is ${TARGET_USER@Q}, but there is no such user"
    [[ ${DRIVER_OVERRIDE-} == ?(vfio-pci|"$UIO") ]] ||
        die "DRIVER_OVERRIDE is ${DRIVER_OVERRIDE@Q}; nvlane works with vfio-pci and $UIO"
}

become_only_writer() { # COMMAND
    ((EUID == 0)) || die "'$1' needs root; put any variables after sudo: sudo HUGEMEM=4096 ${0@Q} $1"
    mkdir -p "$STATE"
    exec 9>"$STATE/lock"
    flock -w 120 9 || die "another setup.sh has been running for two minutes; wait for it to end"
}

# ---- Hugepages

meminfo() { awk -v key="$1:" '$1 == key { value = $2 } END { print value + 0 }' /proc/meminfo; }

page_kib=$(meminfo Hugepagesize)
pool=hugepages/hugepages-${page_kib}kB
readonly page_kib pool
mib_of_pages() { echo $(($1 * page_kib / 1024)); }

# One folder for each NUMA node, or the machine's on a kernel without NUMA.
pool_folders() {
    local folders=("$NODES"/node+([0-9])/"$pool")
    printf '%s\n' "${folders[@]:-/sys/kernel/mm/$pool}"
}

pages_in() { # FOLDER; surplus pages go away by themselves and are no reservation
    echo $(($(<"$1/nr_hugepages") - $(<"$1/surplus_hugepages")))
}

# Only the first config records, so that reset returns to the state before all of them.
record_earlier_pages() {
    local folder
    [[ ! -e $STATE/hugepages ]] || return 0
    for folder in $(pool_folders); do
        echo "$(pages_in "$folder") $folder"
    done >"$STATE/hugepages"
}

# The largest pool that leaves a quarter of the memory, and at least MIN_SPARE_MIB, available.
safe_pages() {
    local spare_kib=$(($(meminfo MemTotal) / 4)) pages
    ((spare_kib >= MIN_SPARE_MIB * 1024)) || spare_kib=$((MIN_SPARE_MIB * 1024))
    pages=$(($(meminfo HugePages_Total) + ($(meminfo MemAvailable) - spare_kib) / page_kib))
    echo $((pages > 0 ? pages : 0))
}

wanted_pages() {
    if [[ ${NRHUGE-} && -z ${HUGEMEM-} ]]; then
        echo $((10#$NRHUGE))
    else
        echo $(((10#${HUGEMEM:-$DEFAULT_HUGEMEM_MIB} * 1024 + page_kib - 1) / page_kib))
    fi
}

reserve_hugepages() {
    local pages safe earlier got
    if ((page_kib == 0)); then
        echo "Hugepages: this kernel has none; nvlane runs without them"
        return
    fi
    record_earlier_pages
    pages=$(wanted_pages) safe=$(safe_pages)
    earlier=$(awk '{ sum += $1 } END { print sum + 0 }' "$STATE/hugepages")
    if ((pages > safe && pages > earlier)); then
        echo "Hugepages: $(mib_of_pages "$pages") MiB would leave this machine too little memory;" \
            "$(mib_of_pages "$safe") MiB is safe"
        pages=$safe
    fi
    if ((pages < earlier)); then
        echo "Hugepages: keeping the $(mib_of_pages "$earlier") MiB that were there; others may need them"
        pages=$earlier
    fi
    # The machine-wide file deals pages out to the NUMA nodes in turn, passing over full ones.
    write_sysfs "/sys/kernel/mm/$pool/nr_hugepages" "$pages" ||
        complain "cannot reserve hugepages; in a container, run setup.sh on its host"
    got=$(pages_in "/sys/kernel/mm/$pool")
    ((got >= pages)) || echo "Hugepages: the kernel gave only $got of $pages pages;" \
        "if memory is fragmented, run this soon after boot or boot with hugepages=$pages"
    show_hugepages
}

restore_hugepages() {
    local pages folder
    [[ -e $STATE/hugepages ]] || return 0
    while read -r pages folder; do
        write_sysfs "$folder/nr_hugepages" "$pages" || die "cannot restore $folder/nr_hugepages to $pages"
    done <"$STATE/hugepages"
    rm "$STATE/hugepages"
    show_hugepages
}

show_hugepages() {
    local folder pages place
    ((page_kib)) || { echo "Hugepages: this kernel has none"; return; }
    for folder in $(pool_folders); do
        pages=$(<"$folder/nr_hugepages") place=''
        [[ ! $folder =~ /node([0-9]+)/ ]] || place=" on node ${BASH_REMATCH[1]}"
        echo "Hugepages$place: $(mib_of_pages "$pages") MiB" \
            "($pages pages of $page_kib KiB, $(<"$folder/free_hugepages") free)"
    done
}

# ---- What sysfs says about a drive

is_drive() { [[ -e $PCI/$1 && $(<"$PCI/$1/class") == "$NVME_CLASS" ]]; }

all_drives() {
    local path
    for path in "$PCI"/*; do
        if is_drive "${path##*/}"; then echo "${path##*/}"; fi
    done
}

link_name() { # LINK_TO_A_FOLDER; prints nothing if there is no such link
    (if cd -P "$1" 2>/dev/null; then echo "${PWD##*/}"; fi)
}
driver_of() { link_name "$PCI/$1/driver"; }

# VFIO's own mode for machines without an IOMMU makes up groups. nvlane does not use that mode.
group_of() { # ADDRESS
    grep -qsx vfio-noiommu "$PCI/$1/iommu_group/name" || link_name "$PCI/$1/iommu_group"
}

why_excluded() { # ADDRESS
    if [[ ${blocked[$1]-} ]]; then
        echo "in PCI_BLOCKED"
    elif [[ ${PCI_ALLOWED-} && -z ${allowed[$1]-} ]]; then
        echo "not in PCI_ALLOWED"
    fi
}

# With native multipath the controller has only a hidden nvmeXcYnZ; what people use is nvmeXnZ.
disks_of() { # ADDRESS
    local path name
    for path in "$PCI/$1"/nvme/nvme*/nvme+([0-9])?(c+([0-9]))n+([0-9]); do
        name=${path##*/}
        echo "${name/c+([0-9])n/n}"
    done
}

# The sysfs folder of every device node that leads to the drive.
nodes_of() { # ADDRESS
    local disk path paths=("$PCI/$1"/nvme/nvme*)
    for disk in $(disks_of "$1"); do
        paths+=("/sys/class/block/$disk" "/sys/class/block/$disk"p+([0-9])
            "/sys/class/nvme-generic/ng${disk#nvme}")
    done
    for path in "${paths[@]}"; do
        if [[ -e $path/dev ]]; then echo "$path"; fi
    done
}

# ---- Who uses a drive
#
# Devices are compared by a key of type and number, "b259:0", since a container may have its own
# name for a node.

key_of_sysfs() { # FOLDER
    if [[ $1 == /sys/class/block/* ]]; then echo "b$(<"$1/dev")"; else echo "c$(<"$1/dev")"; fi
}

# Reads NUL-separated paths and prints "KEY PATH" for each device node among them.
keys_of_paths() {
    local status=0 mode major minor path
    # stat fails on a file that was closed meanwhile, and hangs on one of a dead file server.
    timeout -k 5 60 xargs -0r stat -L -c '%A %t %T %n' -- 2>/dev/null | { grep '^[bc]' || :; } |
        while read -r mode major minor path; do
            echo "${mode:0:1}$((16#$major)):$((16#$minor)) $path"
        done || status=$?
    ((status == 0 || status == 123))
}

note_user_of_file() { # FILE DESCRIPTION
    local key
    read -r key _ < <(printf '%s\0' "$1" | keys_of_paths) || return 0
    users[$key]=$2
}

find_process_users() {
    local open_nodes key path name
    open_nodes=$(printf '%s\0' /proc/+([0-9])/fd/* | keys_of_paths) ||
        die "cannot tell which drives are open: listing open files hung; is a network mount dead?"
    while read -r key path; do
        [[ $key && -z ${users[$key]-} ]] || continue
        path=${path%/fd/*}
        read -r name 2>/dev/null <"$path/comm" || continue
        users[$key]="open in process ${path#/proc/} (${name//[^[:print:]]/?})"
    done <<<"$open_nodes"
}

# Loop devices and the kernel's NVMe target make no exclusive claim, so only these files show them.
find_kernel_users() {
    local file name
    for file in /sys/block/loop*/loop/backing_file; do
        name=${file#/sys/block/}
        note_user_of_file "$(<"$file")" "behind ${name%%/*}"
    done
    for file in /sys/kernel/config/nvmet/subsystems/*/{namespaces/*,passthru}/enable; do
        [[ $(<"$file") == 1 ]] || continue
        note_user_of_file "$(<"${file%/*}/device_path")" "exported by the kernel's NVMe target"
    done
    while read -r file _; do
        [[ $file != /* ]] || note_user_of_file "$file" "used as swap"
    done < <(cat /proc/swaps 2>/dev/null)
}

# Each mount namespace is read once. btrfs gives its mounts made-up numbers, and lists its members.
find_mounts() {
    local namespace process where number place member seen=()
    for process in /proc/self /proc/+([0-9]); do
        for namespace in "${seen[@]}"; do
            [[ ! $process/ns/mnt -ef $namespace ]] || continue 2
        done
        [[ -e $process/ns/mnt ]] || continue
        seen+=("$process/ns/mnt") where=''
        [[ $process == /proc/self ]] || where=" in the mount namespace of process ${process#/proc/}"
        while read -r _ _ number _ place _; do
            : "${users[b$number]:="mounted on ${place//[^[:print:]]/?}$where"}"
        done < <(cat "$process/mountinfo" 2>/dev/null)
    done
    for member in /sys/fs/btrfs/*/devices/*/dev; do
        users[b$(<"$member")]="part of a mounted btrfs file system"
    done
}

# Fills "users": for each device key, one thing that uses the device.
find_users() {
    declare -gA users=()
    find_mounts
    find_kernel_users
    find_process_users
}

# An exclusive open fails on a disk that anything has claimed, in whole or in part. That catches
# what no list shows, such as ZFS or a lazily unmounted file system. The shell has no such open.
why_claimed() { # DISK
    python3 -ISc '
import errno, os, sys
try:
    os.close(os.open("/dev/" + sys.argv[1], os.O_RDONLY | os.O_EXCL))
except OSError as error:
    if error.errno == errno.EBUSY:
        print(sys.argv[1], "is claimed exclusively, perhaps by a lazily unmounted file system or ZFS")
    else:
        print(sys.argv[1], "cannot be checked:", error.strerror)
' "$1" || echo "$1 cannot be checked without python3; install that package"
}

# Prints one reason, or nothing for a drive that is free.
why_in_use() { # ADDRESS
    local node user holders disk reason
    for node in $(nodes_of "$1"); do
        holders=("$node"/holders/*)
        user=${users[$(key_of_sysfs "$node")]-}
        ((${#holders[@]} == 0)) || user="held by ${holders[*]##*/}"
        [[ -z $user ]] || { echo "${node##*/} is $user"; return; }
    done
    ((EUID == 0)) || return 0
    for disk in $(disks_of "$1"); do
        reason=$(why_claimed "$disk")
        [[ -z $reason ]] || { echo "$reason"; return; }
    done
}

why_held() { # ADDRESS
    local group node user
    group=$(group_of "$1")
    for node in "/sys/class/vfio/$group" "$PCI/$1"/vfio-dev/vfio* "$PCI/$1"/uio/uio*; do
        [[ -e $node/dev ]] || continue
        user=${users[$(key_of_sysfs "$node")]-}
        [[ -z $user ]] || { echo "it is $user"; return; }
    done
    # A group opens only once. This finds a holder that has kept just the device's descriptor.
    if ((EUID == 0)) && [[ -c /dev/vfio/$group ]] && ! true 2>/dev/null <"/dev/vfio/$group"; then
        echo "a process holds /dev/vfio/$group"
    fi
}

# VFIO hands out whole IOMMU groups, so no other member may keep a driver that does DMA.
group_blockers() { # ADDRESS [ADDRESS_ABOUT_TO_BE_BOUND...]
    local path member driver blockers=''
    for path in "$PCI/$1"/iommu_group/devices/*; do
        member=${path##*/}
        [[ " $* " != *" $member "* ]] || continue
        driver=$(link_name "$path/driver")
        case $driver in
        '' | vfio-pci | pci-stub | pcieport) ;;
        *) blockers+="${blockers:+, }$member ($driver)" ;;
        esac
    done
    echo "$blockers"
}

# ---- Binding

# An empty DRIVER lets the kernel choose.
rebind() { # ADDRESS DRIVER
    write_sysfs "$PCI/$1/driver_override" "$2" || return
    [[ ! -e $PCI/$1/driver ]] || write_sysfs "$PCI/$1/driver/unbind" "$1" || return
    write_sysfs /sys/bus/pci/drivers_probe "$1"
}

give_to_target_user() { # ADDRESS
    local node
    [[ ${TARGET_USER-} ]] || return 0
    node=/dev/vfio/$(group_of "$1")
    if chown -- "$TARGET_USER" "$node"; then
        echo "$1: $node belongs to $TARGET_USER, whose 'ulimit -l' must cover the target's memory"
    else
        complain "$1: cannot give $node to ${TARGET_USER@Q}"
    fi
}

bind_to() { # DRIVER ADDRESS
    local before
    before=$(driver_of "$2")
    if [[ $before == "$1" ]]; then
        echo "$2: already bound to $1"
    elif rebind "$2" "$1" && [[ $(driver_of "$2") == "$1" ]]; then
        echo "$2: ${before:-no driver} -> $1"
    else
        rebind "$2" '' || :
        complain "$2: $1 did not take the drive; dmesg may say why"
        return 1
    fi
}

load_driver() { # DRIVER [MODULE...]
    modprobe -qa "$@" || [[ -d /sys/bus/pci/drivers/$1 ]] ||
        die "cannot load $1; install kmod and the modules of kernel $(uname -r)"
}

bind_without_iommu() { # ADDRESS
    local node reason
    reason=$(why_held "$1")
    [[ -z $reason ]] || { echo "$1: already bound: $reason"; return; }
    load_driver $UIO
    if [[ $(driver_of "$1") == "$UIO" ]]; then
        echo "$1: already bound to $UIO"
    else
        bind_to $UIO "$1" || return 0
        # The firmware may have left the drive's DMA on. Closing the node turns it off.
        for node in "$PCI/$1"/uio/uio*; do true <"/dev/${node##*/}" || :; done
    fi
    echo "$1: no IOMMU protects this machine from the drive; the target needs root and --iova-mode pa"
}

# Passing over a busy drive is normal, unless the admin asked for that very drive.
skip_busy_drive() { # ADDRESS REASON
    if [[ ${allowed[$1]-} ]]; then
        complain "$1: skipped: $2; release it and run this again"
    else
        echo "$1: skipped: $2"
    fi
}

# Fills "free_drives", or "bare_drives" for those without an IOMMU, with the selected drives that may be
# taken. Says why the others may not.
choose_drives() {
    local address reason
    free_drives=() bare_drives=()
    for address in $(all_drives); do
        reason=$(why_excluded "$address")
        [[ -z $reason ]] || { echo "$address: skipped: $reason"; continue; }
        reason=$(why_in_use "$address")
        [[ -z $reason ]] || { skip_busy_drive "$address" "$reason"; continue; }
        if [[ $(group_of "$address") ]]; then
            free_drives+=("$address")
        elif [[ ${DRIVER_OVERRIDE-} == "$UIO" ]]; then
            bare_drives+=("$address")
        else
            complain "$address: skipped: it is not behind an IOMMU. Turn on VT-d or AMD-Vi in the" \
                "firmware, add 'intel_iommu=on iommu=pt' (AMD: 'iommu=pt') to the kernel's command line" \
                "and reboot. A virtual machine needs a virtual IOMMU. If there can be none," \
                "DRIVER_OVERRIDE=$UIO takes the drive all the same, and lets it write to any memory."
        fi
    done
}

bind_drives() {
    local address blockers
    [[ $(all_drives) ]] || { echo "No NVMe drives found"; return; }
    # udev keeps new disks open for a moment.
    ! command -v udevadm >/dev/null || udevadm settle --timeout=10 2>/dev/null || :
    find_users
    choose_drives
    for address in "${bare_drives[@]}"; do bind_without_iommu "$address"; done
    ((${#free_drives[@]})) || return 0
    [[ ${DRIVER_OVERRIDE-} != "$UIO" ]] || echo "DRIVER_OVERRIDE has no effect on drives behind an IOMMU"
    load_driver vfio-pci vfio_iommu_type1
    for address in "${free_drives[@]}"; do
        blockers=$(group_blockers "$address" "${free_drives[@]}")
        if [[ $blockers ]]; then
            complain "$address: skipped: it shares IOMMU group $(group_of "$address") with $blockers;" \
                "unbind that from its driver, or move the drive to another slot"
        elif bind_to vfio-pci "$address"; then
            give_to_target_user "$address"
        fi
    done
}

return_to_kernel() { # ADDRESS
    if rebind "$1" '' && [[ $(driver_of "$1") == nvme ]]; then
        echo "$1: back with the nvme driver"
    else
        complain "$1: the nvme driver did not take the drive; dmesg may say why"
    fi
}

release_drives() {
    local address reason
    find_users
    for address in $(all_drives); do
        [[ $(driver_of "$address") == ?(vfio-pci|"$UIO") ]] || continue
        reason=$(why_excluded "$address")
        [[ -z $reason ]] || { echo "$address: skipped: $reason"; continue; }
        # Unbinding a drive that is held would block until its holder lets go, or pull it from under its holder.
        reason=$(why_held "$address")
        [[ -z $reason ]] || { complain "$address: not reset: $reason; stop that process first"; continue; }
        load_driver nvme
        return_to_kernel "$address"
    done
}

# ---- Status

describe_drive() { # ADDRESS
    local reason blockers
    if [[ $(driver_of "$1") == @(vfio-pci|"$UIO") ]]; then
        reason=$(why_held "$1")
    else
        reason=$(why_in_use "$1")
    fi
    # shellcheck disable=SC2046 # addresses hold no spaces
    blockers=$(group_blockers "$1" $(all_drives))
    if [[ $reason ]]; then
        echo "in use: $reason"
    elif [[ -z $(group_of "$1") ]]; then
        echo "not behind an IOMMU"
    elif [[ $blockers ]]; then
        echo "shares its IOMMU group with $blockers"
    else
        echo free
    fi
}

print_row() { printf '%-13s %-10s %-5s %-6s %-15s %-16s %s\n' "$@"; }

show_drives() {
    local address path ids node group driver disks
    [[ $(all_drives) ]] || { echo "No NVMe drives found"; return; }
    find_users
    print_row Address ID NUMA Group Driver Disks State
    for address in $(all_drives); do
        path=$PCI/$address node=-1
        ids=$(<"$path/vendor"):$(<"$path/device")
        [[ ! -e $path/numa_node ]] || node=$(<"$path/numa_node")
        group=$(group_of "$address") driver=$(driver_of "$address") disks=$(disks_of "$address")
        disks=${disks//$'\n'/,}
        print_row "$address" "${ids//0x/}" "${node/-1/-}" "${group:--}" "${driver:--}" "${disks:--}" \
            "$(describe_drive "$address")"
    done
    ((EUID == 0)) || echo "Without root, other users' processes and mount namespaces are not checked."
}

(($# <= 1)) || die "expected one command, got ${*@Q}; variables go before the script's name"
case ${1-config} in
config)
    check_config_settings
    read_selection
    become_only_writer config
    reserve_hugepages
    bind_drives
    ;;
reset)
    read_selection
    become_only_writer reset
    release_drives
    # A target that still runs may yet need its pages.
    if ((exit_status == 0)); then restore_hugepages; else echo "Hugepages: left as they are"; fi
    ;;
status)
    show_hugepages
    show_drives
    ;;
help | -h | --help) usage ;;
*) die "unknown command ${1@Q}; use config, status, reset or help" ;;
esac
exit "$exit_status"
