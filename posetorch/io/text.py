"""Text files, as editors and spreadsheets save them."""

from pathlib import Path


def read_text(file: Path) -> str:
    """Decode by the byte-order mark, or else as UTF-8, or else as Windows-1252."""
    from bs4 import UnicodeDammit

    return UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
