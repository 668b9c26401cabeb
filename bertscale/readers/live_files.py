"""Folders that keep their own list of live files: what `datasets` saved, Delta tables, and Spark's streaming output.

Their writers leave old and unfinished files behind. A list rules over the files of its own kind and no others.
"""

import json
import re
from collections.abc import Collection, Iterator
from posixpath import basename, dirname
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from bertscale import storage
from bertscale.errors import UserError

_DATA_FILE = re.compile(r".*\.(arrow|parquet|mds(\.\w+)?)|part-.*")


def stale_files(folder: str, locations: Collection[str]) -> set[str]:
    """Return those of `locations`, which lie below `folder`, that the list of a folder around them does not name."""
    top = folder
    while "=" in basename(top):  # a partition of a table
        top = dirname(top)
    data_files: dict[str, list[str]] = {}  # below each folder
    for location in locations:
        parent = location
        while parent != top and _DATA_FILE.fullmatch(basename(location)):
            parent = dirname(parent)
            data_files.setdefault(parent, []).append(location)
    stale_in_each = storage.read_each(lambda parent: _stale_in(parent, data_files[parent]), sorted(data_files))
    return {location for stale in stale_in_each for location in stale}


def _stale_in(folder: str, files: list[str]) -> list[str]:
    names = storage.list_entries(folder)
    if table_format := _unread_format(folder, names):
        raise UserError(
            f"{folder} is in {table_format}, which bertscale does not read. "
            "Export it as Parquet or JSON Lines with the library that wrote it."
        )
    arrow_files = [file for file in files if file.endswith(".arrow")]
    try:
        if "_delta_log" in names:
            live = _require(folder, _delta_files(folder))
            return [file for file in files if file.endswith(".parquet") and file not in live]
        if "_spark_metadata" in names:
            live = _streamed_names(folder)
            return [file for file in files if basename(file).startswith("part-") and basename(file) not in live]
        if arrow_files and "state.json" in names and (saved := _saved_files(folder)):
            live = _require(folder, saved)
            return [file for file in arrow_files if file not in live]
        if arrow_files and "dataset_dict.json" in names:
            splits = storage.read_json(f"{folder}/dataset_dict.json")["splits"]
            live = _require(folder, [f"{split}/state.json" for split in splits])
            return [file for file in arrow_files if f"{dirname(file)}/state.json" not in live]
    except (AttributeError, LookupError, TypeError, ValueError, pa.ArrowException) as error:
        raise UserError(f"The list of files that {folder} keeps is damaged: {error!r}.") from error
    return []


def _unread_format(folder: str, names: Collection[str]) -> str | None:
    if any(re.search(r"\.mds(\.\w+)?$", name) for name in names):
        return "MosaicML's MDS format"
    if ".hoodie" in names:
        return "Hudi's table format"
    if "metadata" in names and any(".metadata.json" in name for name in storage.list_entries(f"{folder}/metadata")):
        return "Iceberg's table format"
    return None


def _require(folder: str, paths: Collection[str]) -> set[str]:
    """Return the locations of the listed files, all of which must be there."""
    if missing := sorted(set(paths) - storage.list_files(folder).keys()):
        raise UserError(f"{folder} is incomplete: its list of files names {missing[0]}, which is not in it.")
    return {f"{folder}/{path}" for path in paths}


def _saved_files(folder: str) -> list[str]:
    """List the files that `datasets.load_from_disk` reads. Another program's state.json lists none."""
    state = storage.read_json(f"{folder}/state.json")
    if state.get("_indices_data_files"):
        raise UserError(f"{folder} selects its rows by an index. Load it with `datasets`, and save it as Parquet.")
    return [file["filename"] for file in state.get("_data_files", [])]


def _streamed_names(folder: str) -> set[str]:
    """Spark logs each batch as a line with a version, and then a line for each file. Its paths are absolute."""
    log = f"{folder}/_spark_metadata"
    batches = [f"{log}/{name}" for name in storage.list_files(log) if re.fullmatch(r"\d+(\.compact)?", name)]
    lines = (line for batch in storage.read_each(storage.read_bytes, batches) for line in batch.splitlines()[1:])
    return {basename(json.loads(line)["path"]) for line in lines}


def _delta_files(folder: str) -> set[str]:
    """Replay a Delta table's log. A file is known by its path together with its deletion vector, if it has one."""
    live: set[tuple[str, str | None, int | None]] = set()
    for action in _delta_actions(f"{folder}/_delta_log"):
        if action.get("sidecar"):
            raise _unread_delta(folder, "V2 checkpoints")
        for kind, apply in [("add", live.add), ("remove", live.discard)]:
            if file := action.get(kind):
                vector = file.get("deletionVector") or {}
                apply((unquote(file["path"]), vector.get("pathOrInlineDv"), vector.get("offset")))
    if any(vector for _, vector, _ in live):
        raise _unread_delta(folder, "deletion vectors")
    return {path for path, _, _ in live}


def _delta_actions(log: str) -> Iterator[dict[str, Any]]:
    """Yield those of the last checkpoint, if there is one, and of each commit after it."""
    from pyarrow import parquet

    names = storage.list_files(log, recursive=False)
    version = storage.read_json(f"{log}/_last_checkpoint")["version"] if "_last_checkpoint" in names else -1
    checkpoint = [name for name in names if re.fullmatch(rf"{version:020d}\.checkpoint[.\d]*\.parquet", name)]
    if version >= 0 and not checkpoint:
        raise _unread_delta(dirname(log), "a checkpoint that is missing, or is a V2 checkpoint")
    for name in checkpoint:
        with storage.open_file(f"{log}/{name}") as file:
            for batch in parquet.ParquetFile(file).iter_batches(columns=["add.path", "add.deletionVector", "sidecar"]):
                yield from batch.to_pylist()
    commits = [name for name in names if re.fullmatch(r"\d{20}\.json", name) and int(name[:20]) > version]
    if commits != [f"{version + 1 + index:020d}.json" for index in range(len(commits))] or not (commits or checkpoint):
        raise UserError(f"{log} lacks some of its commits, so it does not tell which of the table's rows count.")
    for commit in storage.read_each(storage.read_bytes, [f"{log}/{name}" for name in commits]):
        yield from map(json.loads, filter(bytes.strip, commit.splitlines()))


def _unread_delta(folder: str, feature: str) -> UserError:
    return UserError(f"{folder} is a Delta table with {feature}, which bertscale does not read. Export it as Parquet.")
