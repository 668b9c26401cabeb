"""Finding the files of a model or tokenizer that is named by a folder or a Hub id."""

import re
from pathlib import Path

from bertscale.errors import UserError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def could_be_hub_id(source: str) -> bool:
    return _HUB_ID.fullmatch(source) is not None


def find_file(source: str, name: str) -> Path | None:
    """Return the local path of the file `name` of `source`, downloaded if need be, or None if it has no such file."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise UserError(f"{source} is a file. Name the folder that holds it, or a Hub id.")
    if not could_be_hub_id(source):
        raise UserError(f"There is no folder {source}.")

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(source, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
        # A mirror of the Hub reports an absent file with a bare 404, which huggingface_hub takes for an outage.
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) == 404:
            return None
        cached = try_to_load_from_cache(source, name)
        if cached is not None and not isinstance(cached, str):  # offline, and the cache knows the file is absent
            return None
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{source} is not a folder here, and the Hub did not give its {name}: {reason}") from error
