#!/usr/bin/env python3
"""Configures and queries a running nvmf_tgt. Run it with --help."""

import sys

from nvlane.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
