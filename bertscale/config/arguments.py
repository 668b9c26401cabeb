"""Sorting the words of a command line into Hydra's flags and `key=value` settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bertscale.errors import UserError

# Each of Hydra's flags is given by its spellings, with the name that it has here.
_FLAGS_WITH_VALUE = {
    "--config-dir": "config_dir",
    "-cd": "config_dir",
    "--config-path": "config_dir",
    "-cp": "config_dir",
    "--config-name": "config_name",
    "-cn": "config_name",
    "--cfg": "cfg",
    "-c": "cfg",
    "--package": "package",
    "-p": "package",
}
_SWITCHES = {"--multirun": "multirun", "-m": "multirun", "--resolve": "resolve"}


@dataclass
class Arguments:
    config_dirs: list[str] = field(default_factory=list)
    config_name: str | None = None
    cfg: str | None = None
    package: str | None = None
    resolve: bool = False
    multirun: bool = False
    words: list[str] = field(default_factory=list)  # all that is not a flag of Hydra's

    def flags(self) -> list[str]:
        """Return the words that would give these flags again."""
        values: list[tuple[str, str | None]] = [("--config-dir", folder) for folder in self.config_dirs]
        values += [("--config-name", self.config_name), ("--cfg", self.cfg), ("--package", self.package)]
        switches = [("--resolve", self.resolve), ("--multirun", self.multirun)]
        with_values = [f"{flag}={value}" for flag, value in values if value]
        return with_values + [flag for flag, is_set in switches if is_set]


@dataclass(frozen=True)
class Word:
    """A word is `key=text`. Hydra's users may put `+` or `++` in front of it, and `wandb agent` puts `--`."""

    prefix: str
    key: str
    text: str

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}={self.text}"


def parse_arguments(words: Sequence[str]) -> Arguments:
    arguments = Arguments()
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if word in _SWITCHES:
            setattr(arguments, _SWITCHES[word], True)
        elif flag in _FLAGS_WITH_VALUE:
            _set_flag(arguments, flag, value if equals else next(remaining, ""))
        else:
            arguments.words.append(word)
    if arguments.cfg not in (None, "job"):
        raise UserError(
            f"--cfg {arguments.cfg} is not offered, since no setting of Hydra's own is used. Try --cfg job."
        )
    if (arguments.resolve or arguments.package) and not arguments.cfg:
        raise UserError("--resolve and --package go with --cfg job.")
    return arguments


def parse_word(word: str) -> Word:
    name, equals, text = word.partition("=")
    key = name.lstrip("+-")
    if not equals and word.startswith("-"):
        raise UserError(f"{word} is not a flag of bertscale. A setting is written as {key}=VALUE.")
    if not equals:
        raise UserError(f"'{word}' is not of the form key=value. Put a value that holds spaces in quotes.")
    return Word(name.removesuffix(key), key, text)


def _set_flag(arguments: Arguments, flag: str, value: str) -> None:
    if not value:
        raise UserError(f"{flag} needs a value.")
    if _FLAGS_WITH_VALUE[flag] == "config_dir":
        arguments.config_dirs.append(value)
    else:
        setattr(arguments, _FLAGS_WITH_VALUE[flag], value)
