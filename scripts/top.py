#!/usr/bin/env python3
"""Shows what a running nvmf_tgt does, by reactor, namespace and host. Run it with --help."""

import sys

from nvlane.top.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
