"""Turn a file or a Hub dataset into records, each with the line (or row) that it came from."""

import functools
import gzip
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from forge.data.columns import (
    ANSWER_FIELDS,
    CHOSEN_FIELDS,
    PROMPT_FIELDS,
    REJECTED_FIELDS,
    TOO_DEEP,
    Record,
    Records,
    normalize,
)
from forge.data.config import DatasetConfig
from forge.data.prompt_template import placeholders
from forge.data.tables import read_csv
from forge.errors import DataError
from forge.util.extras import import_extra
from forge.util.imports import import_object
from forge.util.logging import get_logger
from forge.util.schema import suggest
from forge.util.text import decode, shorten

logger = get_logger(__name__)

MAX_DATASET_BYTES = 2**31
_MAX_YIELDED_ROWS = 5_000_000

_JSON, _PARQUET = (".jsonl", ".ndjson", ".json"), ".parquet"
_SUFFIXES = (*_JSON, _PARQUET, ".csv", ".tsv", ".tab", ".txt", ".xlsx", ".gz")
_GZIP, _ZIP = b"\x1f\x8b", b"PK\x03\x04"
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook. Save it as .xlsx, with no password",
    b"PAR1\x15": "a Parquet file. Give it the suffix .parquet, and don't compress it",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with: git lfs pull",
}
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")
_LATEX_AS_ESCAPE = re.compile(r"\\(?<!\\\\)(boxed|begin|frac|times)\b")


def read_records(config: DatasetConfig) -> Records:
    """Read a dataset with the reader that its path, its suffix and its first bytes call for."""
    path = Path(config.path).expanduser()
    if _is_function(config):
        _refuse_keys(config, "a function", "config", "split", "sheet", "encoding")
        return _call(config)
    _refuse_keys(config, "not a function", "args")
    if path.is_dir() or not path.exists():
        _refuse_keys(config, "a folder or a Hub dataset", "sheet", "encoding")
        return _read_with_datasets(
            str(path) if path.is_dir() else _hub_id(config), config.config, config.split
        )
    _refuse_keys(config, "a single file", "config", "split")
    if path.stat().st_size > MAX_DATASET_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_DATASET_BYTES >> 30} GiB. Use a part of it.")
    if path.suffix.lower() == _PARQUET:
        _refuse_keys(config, "a Parquet file", "sheet", "encoding")
        return _read_parquet(path)
    data, header_score = _read_bytes(path), functools.partial(_header_score, config)
    if data.startswith(_ZIP):
        from forge.data.workbooks import read_workbook  # openpyxl takes long to import

        _refuse_keys(config, "a workbook", "encoding")
        return read_workbook(data, path, config.sheet, header_score)
    _refuse_keys(config, "not a workbook", "sheet")
    try:
        text = decode(data, path, config.encoding).removesuffix("\x1a")  # DOS's end-of-file mark
    except ValueError as error:
        raise DataError(str(error)) from None
    if path.name.lower().removesuffix(".gz").endswith(_JSON) or re.match(r'[\s\[]*\{\s*"', text):
        return _read_json(text, path)
    return read_csv(text, path, header_score)


def is_arrow(config: DatasetConfig) -> bool:
    """Whether the records come through Arrow, which pads their nested objects with nulls."""
    path = Path(config.path).expanduser()
    return path.suffix.lower() == _PARQUET or not (path.is_file() or _is_function(config))


def numbered_rows(count: int = 2000) -> Iterator[Record]:
    """The rows of an environment that makes its own prompts. Each row's `index` can seed one."""
    return ({"prompt": f"Episode {index}"} for index in range(count))


def _is_function(config: DatasetConfig) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):\w+", config.path)) and not Path(config.path).exists()


def _call(config: DatasetConfig) -> Records:
    """The rows that a user's function yields. A run resumes its place only if they are the same each time."""
    function, number = import_object(config.path), 0
    try:
        for number, row in enumerate(function(**config.args), 1):
            if number > _MAX_YIELDED_ROWS:
                raise DataError(f"{config.path} yields over {_MAX_YIELDED_ROWS:,} rows. Make it end.")
            if not isinstance(row, Mapping | str):
                raise DataError(f"{config.path}:{number}: a row is a dict or a prompt, not {shorten(row)}.")
            yield number, {"prompt": row} if isinstance(row, str) else dict(row)
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"{config.path} failed after {number} rows: {error!r}") from error


def _hub_id(config: DatasetConfig) -> str:
    path = Path(config.path).expanduser()
    hub_id = re.fullmatch(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)", config.path)
    if not hub_id or path.suffix.lower() in _SUFFIXES or path.parent.is_dir():
        raise DataError(f"There is no file {path.absolute()}. Paths are relative to the working directory.")
    return hub_id[1]


def _refuse_keys(config: DatasetConfig, kind: str, *keys: str) -> None:
    if any(getattr(config, key) for key in keys):
        raise DataError(f"{config.path} is {kind}, so it has no {' or '.join(keys)}. Remove that key.")


def _header_score(config: DatasetConfig, names: list[str]) -> int:
    """2 for a table's row that names the prompt's column and another that Forge knows, 1 for the prompt's."""
    found = set(map(normalize, names))
    named = [config.prompt_field] if config.prompt_field else placeholders(config.prompt_template or "")
    prompts = found.intersection(map(normalize, named or PROMPT_FIELDS + CHOSEN_FIELDS))
    answers = found.intersection(
        map(normalize, [config.answer_field or "", *ANSWER_FIELDS, *REJECTED_FIELDS])
    )
    return 1 + bool(answers) if prompts else 0


def _read_bytes(path: Path) -> bytes:
    """A file's bytes, unpacked if it is gzipped."""
    data = path.read_bytes()
    if data.startswith(_GZIP):
        try:
            with gzip.open(path) as file:
                data = file.read(MAX_DATASET_BYTES + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path} can't be unpacked: {error}. Was the file cut short?") from None
        if len(data) > MAX_DATASET_BYTES:
            raise DataError(f"{path} unpacks to over the limit of {MAX_DATASET_BYTES >> 30} GiB. Use a part.")
    if data.startswith(b"ustar\0", 257) or data.startswith(b"ustar  \0", 257):
        raise DataError(f"{path} is a tar archive. Unpack it, and name the file inside.")
    for magic, kind in _UNREADABLE.items():
        if data.startswith(magic):
            raise DataError(f"{path} is {kind}.")
    return data


def _read_json(text: str, path: Path) -> Records:
    """Objects one after another or in a list. They are decoded one at a time, to know each one's line."""
    if re.match(r"\s*\[", text) and not text.rstrip().endswith("]"):
        raise DataError(f"{path} opens a [ that it never closes. Was the file cut short?")
    if command := _LATEX_AS_ESCAPE.search(text):
        line = text.count("\n", 0, command.start()) + 1
        logger.warning(
            f"{path}:{line}: in JSON, {command[0]} starts with a control character. Write \\{command[0]}."
        )
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            found = shorten(text[start : start + 200].partition("\n")[0], 80)
            raise DataError(f"{path}:{line}: not valid JSON ({error}): {found}") from None
        except RecursionError:
            raise DataError(f"{path}:{line}: {TOO_DEEP}") from None
        except ValueError as error:
            raise DataError(f"{path}:{line}: {error}.") from None
        if not isinstance(record, dict):
            raise DataError(
                f'{path}:{line}: expected an object like {{"prompt": ...}}, not {shorten(record)}.'
            )
        rows = record.get("data")
        is_wrapper = isinstance(rows, list) and all(isinstance(row, dict) for row in rows)
        if is_wrapper and not text[:start].strip() and not text[end:].strip():
            yield from ((line, row) for row in record["data"])
        else:
            yield line, record


def _read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _without_duplicates([(name, None) for name in file.schema_arrow.names])
            batches = file.iter_batches(batch_size=1024)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, ValueError) as error:
        raise DataError(f"{path} can't be read as Parquet: {error}") from None


def _read_with_datasets(path: str, config: str | None, split: str | None) -> Records:
    """A Hub dataset, or a folder in a layout that the `datasets` library knows."""
    datasets = import_extra("datasets", "datasets")
    try:
        if any(Path(path, name).is_file() for name in ("dataset_dict.json", "state.json")):
            found = datasets.load_from_disk(path)
        else:
            found = datasets.load_dataset(path, config, split=split)
    except Exception as error:  # the library has no common base for its errors
        raise DataError(f"'{path}' is not a file, and loading it as a dataset failed: {error}") from None
    if isinstance(found, dict):
        split = split or (next(iter(found)) if len(found) == 1 else "train")
        if split not in found:
            raise DataError(f"'{path}' has no split '{split}'. {suggest(split, found)}")
        found = found[split]
    return enumerate((row for table in found.with_format("arrow").iter(1024) for row in table.to_pylist()), 1)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {shorten(max(keys, key=keys.count))} appears twice")
    return record
