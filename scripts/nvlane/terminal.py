"""Text for a terminal, which may hold names that hosts and admins chose."""

import sys
import unicodedata

UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def harmless(text: str) -> str:
    """Escapes whatever a terminal would obey instead of showing, and what its encoding lacks."""
    if text.isascii() and text.isprintable():
        return text
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "ascii"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)


def head(text: str, width: int) -> str:
    """As much of its start as fits."""
    while width_of(text) > max(width, 0):
        text = text[:-1]
    return text


def shorten(text: str, width: int) -> str:
    """Keeps the end, where NQNs differ."""
    return text if width_of(text) <= width else "~" + head(text[::-1], width - 1)[::-1]


def size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(UNITS) - 1)
    return f"{count / 1024**power:.1f}".removesuffix(".0") + " " + UNITS[power]
