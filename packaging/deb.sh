#!/bin/bash
# Packs what has been built into $BUILD/deb/*.deb. make deb runs this, and sets the variables.
set -euo pipefail
shopt -s nullglob
umask 022

: "${BUILD:?}" "${VERSION:?}" "${SONAME:?}"
command -v dpkg-shlibdeps >/dev/null || { echo "make deb needs Debian's package dpkg-dev" >&2; exit 1; }
readonly source=$PWD out=$PWD/$BUILD/deb packages=(nvlane libnvlane1 libnvlane-dev)
lib=usr/lib/$(dpkg-architecture -qDEB_HOST_MULTIARCH)
: "${SOURCE_DATE_EPOCH:=$(git log -1 --format=%ct 2>/dev/null || date +%s)}"
export SOURCE_DATE_EPOCH

move() { # PACKAGE PATH [NEW_PATH]
    local to=debian/$1/${3-$2}
    mkdir -p "${to%/*}"
    mv "debian/nvlane/$2" "$to"
}

write_changelog() {
    cat <<END
nvlane ($VERSION) unstable; urgency=medium

  * Built from the source tree by make deb.

 -- $(sed -n 's/^Maintainer: //p' debian/control)  $(date -uR -d "@$SOURCE_DATE_EPOCH")
END
}

# Everything is installed into the package nvlane, and the library's share is then taken out.
share_out() {
    move libnvlane1 "$lib/$SONAME"
    for path in usr/include "$lib"/{libnvlane.so,libnvlane.a,pkgconfig}; do
        move libnvlane-dev "$path"
    done
    [[ ! -d debian/nvlane/usr/share/doc/nvlane/examples ]] || move libnvlane-dev usr/share/doc/nvlane/examples
    find debian/nvlane -type d -empty -delete
}

follow_policy() {
    local root=debian/nvlane page
    install -Dm644 -t $root/lib/systemd/system "$source"/packaging/*.service
    install -Dm755 "$source/packaging/bind_drives.py" $root/usr/libexec/nvlane/bind-drives
    install -Dm755 "$source/packaging/upgrade_daemon.py" $root/usr/libexec/nvlane/upgrade-daemon
    install -Dm644 "$source/packaging/nvlane.default" $root/etc/default/nvlane
    install -Dm644 debian/lintian-overrides $root/usr/share/lintian/overrides/nvlane
    sed -i '1s|^#!/usr/bin/env python3|#!/usr/bin/python3|' $root/usr/bin/nvlane-*
    ln -sf copyright $root/usr/share/doc/nvlane/LICENSE
    for page in "$root"/usr/share/man/*/*; do
        gzip -9n "$page"
    done
    strip --strip-unneeded -R .comment $root/usr/bin/{nvmf_tgt,nvme_perf,nvlane-check} "$root/$lib"/nvlane/* \
        "debian/libnvlane1/$lib/$SONAME"
    strip --strip-debug -D -R .comment "debian/libnvlane-dev/$lib/libnvlane.a"
}

write_control_files() {
    install -m755 debian/{postinst,prerm,postrm} debian/nvlane/DEBIAN
    echo /etc/default/nvlane >debian/nvlane/DEBIAN/conffiles
    echo "libnvlane ${SONAME##*.} libnvlane1 (>= $VERSION)" >debian/libnvlane1/DEBIAN/shlibs
    echo "activate-noawait ldconfig" >debian/libnvlane1/DEBIAN/triggers
    dpkg-shlibdeps -Tdebian/nvlane.substvars debian/nvlane/usr/bin/{nvmf_tgt,nvme_perf,nvlane-check} "debian/nvlane/$lib"/nvlane/*
    dpkg-shlibdeps -Tdebian/libnvlane1.substvars "debian/libnvlane1/$lib/$SONAME"
}

pack() { # PACKAGE
    local root=debian/$1
    install -Dm644 "$source/LICENSE" "$root/usr/share/doc/$1/copyright"
    gzip -9n <debian/changelog >"$root/usr/share/doc/$1/changelog.gz"
    (cd "$root" && find . -type f ! -path './DEBIAN/*' ! -path './etc/*' -printf '%P\0' | sort -z |
        xargs -0 md5sum) >"$root/DEBIAN/md5sums"
    dpkg-gencontrol "-p$1" "-P$root" "-Tdebian/$1.substvars"
    dpkg-deb --root-owner-group --build "$root" "$out" >/dev/null
}

rm -rf "$out"
mkdir -p "$out/work"
cp -r packaging/debian "$out/work"
DESTDIR=$out/work/debian/nvlane prefix=/usr libdir=/$lib mk/install.sh install
cd "$out/work"
write_changelog >debian/changelog
share_out
follow_policy
for package in "${packages[@]}"; do
    mkdir "debian/$package/DEBIAN"
done
write_control_files
for package in "${packages[@]}"; do
    pack "$package"
done
cd "$source"
rm -rf "$out/work"
printf '%s\n' "$BUILD"/deb/*.deb
