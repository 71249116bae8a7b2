"""Read CSV and TSV, as spreadsheets and scripts really write them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from forge.errors import DataError
from forge.util.text import shorten

HeaderScore = Callable[[list[str]], int]

_MAX_CELL_LENGTH = 2**24
_HEADER_SEARCH_ROWS = 30
_EXCEL_TEXT = re.compile(r'="([^"]*)"')  # how exports stop Excel from dropping the zeros of 007


def read_table(text: str, path: Path, header_score: HeaderScore) -> Iterator[tuple[int, dict[str, str]]]:
    """The header is the early row that `header_score` likes best, under any usual separator."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    header_line, dialect = _find_header(text, header_score)
    lines = _lines(text, skip=header_line - 1)
    rows = _cells(csv.reader(lines, strict=True, **dialect), path, header_line)
    _, header = next(rows, (0, []))
    while header and not header[-1]:
        header.pop()
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise DataError(f"{path}:{header_line}: two columns are called {shorten(repeated[0])}. Rename one.")
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise DataError(
                f"{path}:{line}: the row has {len(cells)} cells, but the header names {len(header)}. "
                f"Put double quotes around a cell that holds {dialect['delimiter']!r}."
            )
        if cells[: len(header)] != header:  # files that were joined repeat it
            named = itertools.zip_longest(header, cells, fillvalue="")
            yield line, {name: cell for name, cell in named if name}


def _lines(text: str, skip: int = 0) -> Iterator[str]:
    return itertools.islice((match[0] for match in re.finditer(r".*\n|.+", text)), skip, None)


def _find_header(text: str, header_score: HeaderScore) -> tuple[int, dict[str, Any]]:
    """The header's line and the dialect. Spreadsheets often put a title or `sep=;` above it."""
    candidates = []
    for number, line in enumerate(itertools.islice(_lines(text), _HEADER_SEARCH_ROWS), 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            names = [name for cell in cells if (name := cell.strip())]
            rank = (header_score(names), min(len(names), 2), -number, len(cells))
            candidates.append((rank, number, delimiter if len(cells) > 1 else "\x1f"))
    _, number, delimiter = max(candidates, default=((), 1, ","))
    dialect = {"delimiter": delimiter, "skipinitialspace": True}
    if delimiter == "\t" and not _parses(text, dialect):  # scripts often write TSV with no quoting at all
        dialect["quoting"] = csv.QUOTE_NONE
    return number, dialect


def _parses(text: str, dialect: dict[str, Any]) -> bool:
    try:
        return all(row is not None for row in csv.reader(_lines(text), strict=True, **dialect))
    except csv.Error:
        return False


def _cells(reader: Any, path: Path, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that aren't empty, each with the line that it starts on."""
    line = first_line
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, [_unwrap(cell) for cell in row]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{path}:{line}: can't read this row ({error}). A cell that opens with \" must end with one, "
            'and a quote inside it is written "".'
        ) from None


def _unwrap(cell: str) -> str:
    if cell.startswith('="') and (text := _EXCEL_TEXT.fullmatch(cell)):
        return text[1]
    return cell if "\n" in cell else cell.strip()  # in a cell of several lines, indentation may matter
