"""Read a sheet of an Excel workbook, with each cell as the text that it displays."""

import datetime
import decimal
import io
import warnings
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import openpyxl
import xlfmt
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.datetime import to_excel

from forge.data.columns import Records
from forge.data.tables import HEADER_SEARCH_ROWS, HeaderScore, header_rank, name_cells, report_rows_above
from forge.errors import DataError
from forge.util.logging import get_logger
from forge.util.schema import suggest
from forge.util.text import shorten

logger = get_logger(__name__)

MAX_UNPACKED_BYTES = 2**28  # openpyxl takes ten times as much memory

# These display as the reader's own system writes dates, which the file doesn't record.
_LOCAL_DATE_FORMATS = {BUILTIN_FORMATS[14]: "yyyy-mm-dd", BUILTIN_FORMATS[22]: "yyyy-mm-dd hh:mm"}


def read_workbook(data: bytes, path: Path, sheet_name: str | None, header_score: HeaderScore) -> Records:
    """The records of the sheet of that name, or else of the only visible one that holds a dataset."""
    workbook, with_formulas, has_pictures = _open(data, path)
    sheet = _choose_sheet(workbook, path, sheet_name, header_score)
    header_row = _find_header(sheet, header_score)[1]
    formulas = [
        sheet[cell.coordinate] for cell in _cells(with_formulas[sheet.title]) if cell.data_type == "f"
    ]
    _check_cells([cell for cell in {*_cells(sheet), *formulas} if cell.row >= header_row], path)
    _report_doubts(sheet, formulas, has_pictures, path)
    rows = _rows(_cells(sheet))
    for merged in sheet.merged_cells.ranges:  # a cell that spans several rows belongs to each of them
        if merged.min_row > header_row and (text := rows.get(merged.min_row, {}).get(merged.min_col)):
            for row in range(merged.min_row, merged.max_row + 1):
                if row in rows:
                    rows[row][merged.min_col] = text
    table = [(row, _dense(rows[row])) for row in sorted(rows)]
    report_rows_above([cells for row, cells in table if row <= header_row], f"{path}:{header_row}")
    return name_cells((entry for entry in table if entry[0] >= header_row), path, "Give each column a name.")


def _check_cells(cells: list[Any], path: Path) -> None:
    """Refuse the first cell that has no value to display."""
    for cell in sorted(cells, key=lambda cell: (cell.row, cell.column)):
        if cell.data_type == "e":
            raise DataError(f"{path}:{cell.row}: {cell.coordinate} shows the error {cell.value}. Correct it.")
        if cell.value is None and cell.data_type == "n":
            raise DataError(
                f"{path}:{cell.row}: the formula in {cell.coordinate} has never been calculated. "
                "Open the workbook in a spreadsheet program, and save it."
            )


def _report_doubts(sheet: Any, formulas: list[Any], has_pictures: bool, path: Path) -> None:
    """Warn where the rows may differ from what the user sees in a spreadsheet program."""
    if has_pictures:
        logger.warning(f"{path} has pictures, which are left out.")
    if any(row.hidden for row in sheet.row_dimensions.values()):
        logger.warning(f"{path} has hidden rows, which are read like the others.")
    if formulas and all(cell.value == 0 for cell in formulas):
        logger.warning(f"{path} has 0 for every formula. If a script wrote it, recalculate and save it.")
    if any(cell.is_date and cell.number_format in _LOCAL_DATE_FORMATS for cell in _cells(sheet)):
        logger.warning(
            f"{path} has dates that each system displays its own way. They are read as YYYY-MM-DD."
        )


def _open(data: bytes, path: Path) -> tuple[Any, Any, bool]:
    """The workbook with its formulas' results, the same with the formulas, and whether it has pictures."""
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
        if not any(member.filename.startswith("xl/") for member in members):
            raise DataError(
                f"{path} is a zip archive, but no Excel workbook. Unpack it, or save it as .xlsx."
            )
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise DataError(
                f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES >> 20} MiB. Save it as CSV."
            )
        with warnings.catch_warnings(action="ignore"):  # they are about styles and extensions
            results, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), data_only=on) for on in (True, False)
            )
    except DataError:
        raise
    except Exception as error:  # a damaged file makes the library raise anything
        raise DataError(
            f"{path} can't be read as an Excel workbook ({error}). Save the sheet as CSV, or as .xlsx again."
        ) from None
    return results, formulas, any(member.filename.startswith("xl/media/") for member in members)


def _choose_sheet(workbook: Any, path: Path, name: str | None, header_score: HeaderScore) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if name:
        if name not in sheets:
            raise DataError(f"{path} has no sheet '{name}'. {suggest(name, sheets)}")
        return sheets[name]
    visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible" and _cells(sheet)]
    fitting = [title for title in visible if _find_header(sheets[title], header_score)[0]] or visible
    if len(fitting) != 1:
        problem = "several sheets with rows" if fitting else "no rows on a visible sheet"
        raise DataError(
            f"{path} has {problem}. Set `sheet` to one of {shorten(fitting or list(sheets), 400)}."
        )
    if others := [title for title, sheet in sheets.items() if title != fitting[0] and _cells(sheet)]:
        logger.warning(f"{path}: reading the sheet {shorten(fitting[0])}, and not {shorten(others)}.")
    return sheets[fitting[0]]


def _cells(sheet: Any) -> list[Any]:
    """The cells that hold something. `iter_rows` would make every empty one up to the last with a style."""
    return [cell for cell in sheet._cells.values() if cell.value is not None]


def _find_header(sheet: Any, header_score: HeaderScore) -> tuple[int, int]:
    """The score and the number of the early row that looks most like a header."""
    cells = _cells(sheet)
    first = min((cell.row for cell in cells), default=1)
    rows = _rows([cell for cell in cells if cell.row < first + HEADER_SEARCH_ROWS])
    ranks = {row: header_rank(_dense(rows[row]), header_score) for row in sorted(rows)} or {1: (0, 0)}
    best = max(ranks, key=ranks.__getitem__)
    return ranks[best][0], best


def _rows(cells: list[Any]) -> dict[int, dict[int, str]]:
    rows: dict[int, dict[int, str]] = defaultdict(dict)
    for cell in cells:
        rows[cell.row][cell.column] = _displayed(cell)
    return rows


def _dense(row: dict[int, str]) -> list[str]:
    return [row.get(column, "") for column in range(1, max(row) + 1)]


def _displayed(cell: Any) -> str:
    value, code = cell.value, _LOCAL_DATE_FORMATS.get(cell.number_format, cell.number_format)
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, datetime.timedelta):
        value = to_excel(value)
    if type(value) in (int, float) and code.lower() in ("general", "@"):
        # How many digits show depends on the column's width, so give all 15 that Excel keeps.
        return str(value) if isinstance(value, int) else f"{decimal.Decimal(f'{value:.15g}'):f}"
    try:
        return str(xlfmt.format_value(value, code)).strip()
    except (ArithmeticError, ValueError, TypeError):
        raise DataError(
            f"The cell {cell.coordinate} of the sheet {shorten(cell.parent.title)} holds {value}, which its "
            f"format {shorten(code)} can't display. Format it as General or Text."
        ) from None
