#!/usr/bin/env python3
"""Plans, applies, checks and reverts a NIC's ADQ set-up. Run it with --help."""

import sys

from nvlane.adq.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
