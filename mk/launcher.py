#!/usr/bin/env python3
"""One of nvlane's commands. Run it with --help."""

import os
import sys

if __name__ == "__main__":
    sys.path.insert(0, os.path.realpath(os.path.realpath(__file__) + "/../../share/nvlane"))
    from nvlane.cli import main

    sys.exit(main(sys.argv[1:]))
