"""These tests boot the guest of test/guest, and their scenarios are there."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "guest"))
