"""Text that comes from users: reading it however it was saved, and showing it safely."""

import codecs
import os
import re
from pathlib import Path

from forge.util.logging import get_logger

logger = get_logger(__name__)

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Control characters other than tab and newline, those that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on, such as an escape sequence."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(value: object, width: int = 120) -> str:
    """A value's repr, cut to fit in a message."""
    text = printable(repr(value))
    return text if len(text) <= width else text[: width - 3] + "..."


def common_prefix(one: str, other: str) -> str:
    """The text that both start with."""
    return os.path.commonprefix([one, other])  # noqa: RUF071 - these are texts, not paths


def unfenced(text: str) -> str:
    """A file's text without the Markdown fence that it was copied with. Lines keep their numbers."""
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def detect_encoding(data: bytes, path: Path) -> str:
    """The codec that reads `data`. A guess is logged; damaged UTF-8 is left for the reader to report."""
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    if head.count(0) > len(head) // 8:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if data.isascii() or data.startswith(codecs.BOM_UTF8) or _mostly_utf8(data):
        return "utf-8-sig"
    encoding, example = _legacy_encoding(data)
    logger.warning(
        f"{path} is not UTF-8, so it is read as {encoding}: {shorten(example)}. "
        "If that looks wrong, save the file as UTF-8."
    )
    return encoding


def _unusual_lines(data: bytes) -> list[bytes]:
    """The first lines that hold more than ASCII: the only ones that tell encodings apart."""
    first = re.search(rb"[\x80-\xff]", data)
    start = data.rfind(b"\n", 0, first.start()) + 1 if first else 0
    return [line for line in data[start : start + 2**20].splitlines() if not line.isascii()][:500]


def _mostly_utf8(data: bytes) -> bool:
    sample = b"\n".join(_unusual_lines(data))
    rest, valid = _UTF8_CHARACTER.subn(b"", sample)
    return valid >= sum(byte > 127 for byte in rest)


def _legacy_encoding(data: bytes) -> tuple[str, str]:
    from charset_normalizer import from_bytes

    lines = _unusual_lines(data)
    sample = b"\n".join(lines)
    encoding = "cp1252"
    # Detectors confuse the Latin code pages on short texts, and Windows' Western one is by far the commonest.
    # Other scripts show as runs of high bytes.
    if re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", sample) and (best := from_bytes(sample).best()):
        encoding = best.encoding
    return encoding, lines[0].decode(encoding, "replace")
