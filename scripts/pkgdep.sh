#!/bin/bash
# Install the Debian 12 packages that nvlane needs and this machine lacks.
#
# Usage: scripts/pkgdep.sh [build|test]
#   build   what ./configure && make needs (default)
#   test    that, and what test/run.sh needs
set -euo pipefail

readonly BUILD_PACKAGES=(gcc make pkg-config libc6-dev python3 libdpdk-dev libnuma-dev libisal-dev
    libaio-dev liburing-dev libjson-c-dev libssl-dev libibverbs-dev librdmacm-dev ibverbs-providers librbd-dev)
readonly TEST_PACKAGES=(libcunit1-dev python3-pytest python3-venv clang clang-format clang-tidy
    libclang-rt-14-dev shellcheck valgrind strace ethtool iproute2 git dpkg-dev python3-pytest-xdist
    openssl libgnutls30)
# Not openssh-server, which would start a daemon: test/report unpacks it privately, and it needs libwrap0.
readonly REPORT_PACKAGES=(python3-matplotlib openssh-client libwrap0)
# What Ceph's daemons and tools need. test/harness/ceph.py unpacks those themselves, for the same reason.
readonly CEPH_PACKAGES=(libfuse2 libleveldb1d libpmem1 libsnappy1v5 libradosstriper1 python3-rados
    python3-ceph-argparse python3-prettytable)
readonly INSTALL_PACKAGES=(g++ abigail-tools man-db groff-base bash-completion mmdebstrap)
# The guest runs on this machine's root file system, so its tools are installed here too.
readonly GUEST_PACKAGES=(qemu-system-x86 busybox-static cpio kmod xz-utils zstd nvme-cli fio jq
    e2fsprogs btrfs-progs dmsetup mount)
# test/guest/vm-run downloads and unpacks this one. Installing it would change how the machine boots.
readonly GUEST_KERNEL=${VM_RUN_KERNEL:-linux-image-6.12-amd64}

die() { echo "pkgdep.sh: $*" >&2; exit 1; }

is_debian_12() {
    grep -qsx 'ID=debian' /etc/os-release && grep -qsx 'VERSION_ID="12"' /etc/os-release
}

is_installed() { # PACKAGE
    local states # one for each architecture
    states=$(dpkg-query -W -f ' ${db:Status-Status}' "$1" 2>/dev/null) && [[ $states == *' installed'* ]]
}

apt_get() {
    local as_root=()
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "there is no sudo here; as root, run: ${0@Q} $purpose"
        as_root=(sudo)
        # Without a terminal nobody could answer a password prompt.
        true 2>/dev/null </dev/tty || as_root+=(-n)
    fi
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -q -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3 "$@" </dev/null
}

# One broken third-party source fails the update, though Debian's own lists have arrived.
update_lists() {
    apt_get update || echo "pkgdep.sh: apt-get update failed; going on with the lists that are here" >&2
}

(($# <= 1)) || die "expected one of build and test, got ${*@Q}"
purpose=${1-build}
case $purpose in
build) needed=("${BUILD_PACKAGES[@]}") ;;
test) needed=("${BUILD_PACKAGES[@]}" "${TEST_PACKAGES[@]}" "${REPORT_PACKAGES[@]}" "${INSTALL_PACKAGES[@]}"
    "${GUEST_PACKAGES[@]}" "${CEPH_PACKAGES[@]}") ;;
help | -h | --help) sed -n '2,/^set /s/^# \?//p' "$0"; exit ;;
*) die "unknown argument ${purpose@Q}; use build or test" ;;
esac

# Not an error: the packages may well be there, and ./configure names any that is not.
if ! is_debian_12; then
    echo "pkgdep.sh: this is not Debian 12, so nothing is installed. You need the equivalents of:"
    echo "${needed[*]}" | fold -s -w 100 | sed 's/^/    /'
    exit
fi

missing=()
for package in "${needed[@]}"; do
    is_installed "$package" || missing+=("$package")
done

if ((${#missing[@]})); then
    echo "pkgdep.sh: installing ${missing[*]}"
    update_lists
    apt_get install -y --no-install-recommends "${missing[@]}" ||
        die "cannot install the packages; deal with the error above, or run as root:" \
            "apt-get install ${missing[*]}"
elif [[ $purpose == test ]] && ! apt-cache show "$GUEST_KERNEL" &>/dev/null; then
    update_lists
fi
echo "pkgdep.sh: the $purpose packages are installed"
