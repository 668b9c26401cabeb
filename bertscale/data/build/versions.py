"""The libraries that have a say in the bytes of shards."""

from importlib import metadata

from bertscale.errors import UserError

_LIBRARIES = ("mwparserfromhell", "sentencex", "tokenizers", "pyarrow")  # prose, sentences, ids, files


def installed_versions() -> dict[str, str]:
    """The first of them is optional."""
    return {name: version for name in _LIBRARIES if (version := _version(name))}


def detector_version() -> dict[str, str]:
    """Only a job that detects languages depends on this."""
    return {"py3langid": metadata.version("py3langid")}


def check_worker_versions(submitted: dict[str, str]) -> None:
    """Refuse to work with other libraries than the job's, or its shards would depend on which worker got a task."""
    for name in submitted:
        version = _version(name) or "not installed"
        if version != submitted[name]:
            raise UserError(
                f"A worker has {name} {version}, and the machine that started the job has {submitted[name]}. "
                "Install both with `pip install --constraint constraints.txt`, or build the workers' image as "
                "`python -m bertscale.pipelines.image` says."
            )


def _version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)
