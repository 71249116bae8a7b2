"""Turn a file or a Hub dataset into records, each with the line (or row) that it came from."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forge.data.columns import header_score
from forge.data.config import DatasetConfig
from forge.data.tables import read_table
from forge.errors import DataError
from forge.util.extras import import_extra
from forge.util.schema import suggest
from forge.util.text import detect_encoding, shorten, unfenced

Record = dict[str, Any]
Records = Iterator[tuple[int, Record]]

MAX_DATASET_BYTES = 2**31
MAX_ROW_BYTES = 2**24

_JSON, _TABLE, _PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab", ".txt"), (".parquet",)
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff]*")
_BINARY = {
    b"PK\x03\x04": "an Excel workbook or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with: git lfs pull",
}


def read_records(config: DatasetConfig) -> Records:
    """Pick the reader by the path, the suffix and the first characters."""
    path = Path(config.path).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_with_datasets(str(path), config.config, config.split)
    if not path.exists():
        hub_id = re.fullmatch(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)", config.path)
        if not hub_id or suffix in _JSON + _TABLE + _PARQUET or path.parent.is_dir():
            raise DataError(
                f"There is no file {path.absolute()}. Paths are relative to the working directory."
            )
        return _read_with_datasets(hub_id[1], config.config, config.split)
    if config.config or config.split:
        raise DataError(f"{path} is a single file, so it has no config or split. Remove those keys.")
    if path.stat().st_size > MAX_DATASET_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_DATASET_BYTES >> 30} GiB. Use a part of it.")
    if suffix in _PARQUET:
        return _read_parquet(path)
    text = _read_text(path, config.encoding)
    if suffix in _JSON or re.match(r'[\s\[]*\{\s*"', text):
        return _read_json(text, path)
    return read_table(text, path, lambda row: header_score(row, config.prompt_field, config.answer_field))


def is_arrow(config: DatasetConfig) -> bool:
    """Whether the records come through Arrow, which pads their nested objects with nulls."""
    path = Path(config.path).expanduser()
    return path.suffix.lower() in _PARQUET or not path.is_file()


def _read_text(path: Path, encoding: str | None) -> str:
    """The whole file, with `\\n` ending its lines."""
    data = path.read_bytes()
    for magic, kind in _BINARY.items():
        if data.startswith(magic):
            raise DataError(f"{path} is {kind}.")
    try:
        text = data.decode(encoding or detect_encoding(data, path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}:{line}: this is not valid {error.encoding}. Save the file as UTF-8, or set `encoding`."
        ) from None
    # The end-of-file mark of DOS tools still turns up.
    text = text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff").removesuffix("\x1a")
    return unfenced(text)


def _read_json(text: str, path: Path) -> Records:
    """Objects one after another or in an array, on one line each or not."""
    if re.match(r"\s*\[", text) and not text.rstrip().endswith("]"):
        raise DataError(f"{path} opens a [ that it never closes. Was the file cut short?")
    decode = json.JSONDecoder(object_pairs_hook=_without_duplicates).raw_decode
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            record, end = decode(text, start)
        except json.JSONDecodeError as error:
            found = shorten(text[start : start + 200].partition("\n")[0], 80)
            raise DataError(f"{path}:{line}: not valid JSON ({error}): {found}") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}:{line}: {error}.") from None
        if not isinstance(record, dict):
            raise DataError(
                f'{path}:{line}: expected an object like {{"prompt": ...}}, not {shorten(record)}.'
            )
        if isinstance(rows := record.get("data"), list) and not text[:start].strip() + text[end:].strip():
            yield from ((line, row if isinstance(row, dict) else {"data": row}) for row in rows)
        else:
            yield line, record


def _read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = file.iter_batches(batch_size=1024)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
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
