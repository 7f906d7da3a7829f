#!/bin/bash
# Runs the commands that test_getting_started.py has taken from the manual.
# shellcheck source-path=SCRIPTDIR source=../lib.sh
. "$(dirname "$0")/../lib.sh"

ln -s "$NVL_BUILD" build
bash "$SHARE/page.sh"
