"""A command owns its process. A function of `bertscale.api` is a guest in the caller's, and leaves it as it was.

Beam, DeepSpeed and torch change the process too, so its state is put back here, whoever changed it.
`bertscale.runtime.torch_state` does the same for torch.
"""

import csv
import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from bertscale.terminal import printable

_is_command = False


def is_command() -> bool:
    """Tell whether this process is bertscale's own, so that it may be tuned in ways that cannot be undone."""
    return _is_command


@contextmanager
def as_command() -> Iterator[None]:
    global _is_command
    was_command = _is_command
    _is_command = True
    try:
        yield
    finally:
        _is_command = was_command


@contextmanager
def as_guest() -> Iterator[None]:
    """Put Python's global state back at the end, unless this is a command. It also serves as a decorator."""
    with ExitStack() as stack:
        if not _is_command:
            stack.callback(restore_environment, dict(os.environ))
            stack.callback(random.setstate, random.getstate())
            stack.callback(csv.field_size_limit, csv.field_size_limit())
            stack.callback(setattr, sys, "excepthook", sys.excepthook)  # a process group puts its rank in tracebacks
            stack.enter_context(warnings.catch_warnings())
            stack.enter_context(_restoring_loggers())
            stack.enter_context(_printable_log_records())
        yield


def restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())


@contextmanager
def _restoring_loggers() -> Iterator[None]:
    """Beam gives the root logger a handler, and we quieten Beam's logger and DeepSpeed's."""
    loggers = map(logging.getLogger, [None, "apache_beam", "DeepSpeed"])
    before = [(logger, logger.level, list(logger.handlers), logger.propagate) for logger in loggers]
    try:
        yield
    finally:
        for logger, level, handlers, propagate in before:
            logger.setLevel(level)
            logger.handlers = handlers
            logger.propagate = propagate


@contextmanager
def _printable_log_records() -> Iterator[None]:
    """Our messages go to the caller's handlers, which would pass an escape sequence on to the terminal."""
    make_record = logging.getLogRecordFactory()

    def make_printable_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if str(record.name).startswith("bertscale."):
            record.msg = printable(str(record.msg))
        return record

    logging.setLogRecordFactory(make_printable_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
