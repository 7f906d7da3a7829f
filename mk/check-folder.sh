#!/bin/bash
# Usage: check-folder.sh WHAT PATH
# Refuses a folder whose name would not pass unchanged through make, pkg-config and the linker.
set -euo pipefail
export LC_ALL=C

if [[ $2 != /* ]]; then
    echo "$1 ${2@Q} is not an absolute path" >&2
    exit 2
elif [[ $2 == *[[:cntrl:]\"\'\`\\\$\#:\;,\(\)]* || $2 == *' ' ]]; then
    echo "$1 ${2@Q} cannot be used: it must not end in a space, or hold a control character or one of \"'\`\\\$#:;,()" >&2
    exit 2
fi
