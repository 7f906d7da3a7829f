#!/bin/bash
# Unpacks and configures Debian's source of fio under build/, and prints the folder.
# The machine's apt sources are copied as deb-src entries; its own configuration and lists stay as they are.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/../.."

home=$PWD/build/fio-source
tree=$home/fio

die() { echo "headers.sh: $*" >&2; exit 1; }

private_apt_get() {
    apt-get -q -o Acquire::Retries=3 -o Acquire::Languages=none \
        -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts="$home/sources" \
        -o Dir::State::Lists="$home/lists" -o Dir::Cache="$home/cache" "$@"
}

derive_sources() {
    local main_list='' parts='' list
    eval "$(apt-config shell main_list Dir::Etc::SourceList/f parts Dir::Etc::SourceParts/d)"
    for list in "$main_list" "$parts"/*.list; do
        [[ ! -r $list ]] || sed -nE 's/^\s*deb\s/deb-src /p' "$list" >>"$home/sources/all.list"
    done
    for list in "$parts"/*.sources; do
        sed -E 's/^Types:.*/Types: deb-src/I' "$list" >"$home/sources/${list##*/}"
    done
}

fetch() { # VERSION
    derive_sources
    # A third party's source may have no source packages.
    private_apt_get update || echo "going on with the lists that have arrived"
    (cd "$home" && private_apt_get source --download-only "fio=$1") &&
        dpkg-source --extract "$home"/fio_*.dsc "$tree" &&
        (cd "$tree" && ./configure --disable-native)
}

command -v apt-get >/dev/null || die "there is no apt-get here"
version=$(dpkg-query -W -f '${source:Version}' fio 2>/dev/null) || :
[[ $version ]] || die "Debian's package fio is not installed"

if [[ $(cat "$home/version" 2>/dev/null) != "$version" ]]; then
    rm -rf "$home"
    mkdir -p "$home"/{sources,lists/partial,cache}
    fetch "$version" &>"$home/log" || die "cannot get the source of fio $version: $(tail -n 5 "$home/log")"
    rm -rf "$home"/{lists,cache}
    echo "$version" >"$home/version"
fi
echo "$tree"
