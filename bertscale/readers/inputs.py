"""From what the user typed (files, folders, globs) to a list of files."""

import fnmatch
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pyarrow import fs

from bertscale import storage
from bertscale.errors import UserError
from bertscale.readers.live_files import stale_files

log = logging.getLogger(__name__)

# What download tools, Spark and the datasets library leave beside a corpus.
_BESIDE_A_CORPUS = re.compile(
    r"_SUCCESS|_(common_)?metadata|(README|LICEN[SC]E)(\.\w+)?|dataset_(dict|infos?)\.json|state\.json"
    r"|cache-[0-9a-f]{16}.*\.arrow|Thumbs\.db|desktop\.ini|_(committed|started)_.*|.*_\$folder\$"
)
_FOLDERS_BESIDE_A_CORPUS = {"_temporary", "_spark_metadata", "_change_data", "_delta_log"}


@dataclass(frozen=True)
class InputFile:
    location: str
    size: int
    modified_ns: int


def find_inputs(patterns: Sequence[str], outputs: Sequence[str] = ()) -> list[InputFile]:
    """List each file once, sorted. `outputs` are folders of our own, which may lie inside an input folder."""
    output_prefixes = tuple(f"{storage.absolute(folder)}/" for folder in outputs)
    files: dict[str, InputFile] = {}
    for pattern in patterns:
        found = {name: info for name, info in _expand(pattern).items() if not name.startswith(output_prefixes)}
        if not any(info.size for info in found.values()):
            raise UserError(f"The input {pattern} is empty.")
        if repeated := sorted(found.keys() & files.keys()):
            others = f" (as are {len(repeated) - 1:,} more files)" if len(repeated) > 1 else ""
            log.warning(
                f"{repeated[0]} is named more than once{others}, and is read once. To train on some text more often, "
                "shard it by itself and give it a higher mixture.NAME.weight."
            )
        files |= {name: InputFile(name, info.size, info.mtime_ns or 0) for name, info in found.items()}
    return [files[name] for name in sorted(files)]


def _expand(pattern: str) -> dict[str, fs.FileInfo]:
    location = storage.absolute(pattern)
    info = storage.stat(location)
    if info.is_file:
        return {location: info}
    if info.type == fs.FileType.Unknown:
        raise UserError(f"The input {pattern} is a pipe or a device. Save it as a file, since it is read twice.")

    # A name is taken as typed as far as it exists, so brackets in a folder's name are no glob.
    folder = location
    glob_parts: list[str] = []
    while not storage.exists(folder) and folder.rpartition("/")[0] not in ("", "s3:/", "gs:/"):
        folder, _, part = folder.rpartition("/")
        glob_parts.insert(0, part)
    has_wildcard = re.search(r"[*?\[]", "".join(glob_parts))
    if not storage.exists(folder) or (glob_parts and not has_wildcard):
        hint = " Write several as [a,b]." if "," in pattern else ""
        raise UserError(f"The input {pattern} does not exist.{hint}")

    found = _glob(folder, glob_parts)
    if glob_parts and not found:
        raise UserError(f"The input {pattern} matches no file.")
    found = _without_bookkeeping(found, folder, typed=glob_parts)
    if stale := stale_files(folder, found):
        log.warning(f"Left out {len(stale):,} file(s) that their folder's own list does not name, as {min(stale)}.")
    return {location: info for location, info in found.items() if location not in stale}


def _without_bookkeeping(found: dict[str, fs.FileInfo], folder: str, typed: list[str]) -> dict[str, fs.FileInfo]:
    """Leave out what other tools keep beside a corpus in `folder`, except for a folder whose name was typed."""
    unwanted_folders = _FOLDERS_BESIDE_A_CORPUS - set(typed)
    kept = {}
    left_out = set()
    for location, info in found.items():
        *parents, name = location.removeprefix(f"{folder}/").split("/")
        depths = [depth for depth, parent in enumerate(parents, 1) if parent in unwanted_folders]
        if depths:
            left_out.add("/".join([folder, *parents[: depths[0]], ""]))
        elif _BESIDE_A_CORPUS.fullmatch(name):
            left_out.add(location)
        else:
            kept[location] = info

    names = sorted(left_out)
    if names:
        log.info("Not part of the corpus: %s%s", ", ".join(names[:3]), " ..." if len(names) > 3 else "")
    return kept


def _glob(folder: str, parts: list[str]) -> dict[str, fs.FileInfo]:
    """Find the files that match `parts`, or lie below a folder that does. Hidden ones are left out."""
    is_any_depth = parts[:1] == ["**"]
    found = _glob(folder, parts[1:]) if is_any_depth and len(parts) > 1 else {}
    # A bucket lists a whole tree as cheaply as one level. A disk is walked, so as not to enter hidden folders.
    entries = storage.list_entries(folder, recursive=storage.is_remote(folder) and parts in ([], ["**"]))
    for relative, info in entries.items():
        if any(part.startswith((".", "__MACOSX")) for part in relative.split("/")):
            continue
        if parts and not fnmatch.fnmatchcase(relative, parts[0]):
            continue
        name = f"{folder}/{relative}"
        if info.type == fs.FileType.Directory:
            if not relative:
                raise UserError(f"A pattern cannot enter {name}/, whose name is empty. Name {folder} as a whole.")
            found |= _glob(name, parts if is_any_depth else parts[1:])
        elif len(parts) <= 1:
            if not info.is_file:
                raise UserError(f"The input {name} is a broken link, or not a regular file.")
            found[name] = info
    return found
