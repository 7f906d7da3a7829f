#!/usr/bin/env python3
"""Runs the published NVMe/TCP experiments, and writes a page with plots. Run it with --help."""

import sys

from nvlane.report.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
