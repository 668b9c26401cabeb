"""A sharding job: its tasks, and where it keeps work in progress.

A task's receipt is named by a hash of all that the task's result depends on. So a second run of the command finds what
the first one finished, and can never mistake work on other input or settings for its own.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bertscale import __version__, storage
from bertscale.config.corpus import ShardConfig
from bertscale.text.corpus import Piece, split, text_bytes
from bertscale.text.source import Source

FAN_OUT = 1000  # the most readers of one scratch file
_MIN_TASK_BYTES, _MAX_TASK_BYTES = 1 << 21, 1 << 28
_MIN_SPILL_TOKENS, _MAX_SPILL_TOKENS = 1 << 22, 1 << 25


@dataclass(frozen=True)
class ShardingJob:
    """All that a worker needs to know."""

    config: ShardConfig
    output: str
    scratch: str
    tokenizer_fingerprint: str
    name: str  # a hash of the input and the settings
    spill_tokens: int
    fan_out: int

    def receipt(self, task: str) -> str:
        return f"{self.scratch}/tokenized/{task}.json"

    def work(self, path: str) -> str:
        """A file of the stages after tokenizing, which depend on the whole input."""
        return f"{self.scratch}/{self.name}/{path}"


@dataclass(frozen=True)
class TokenizeTask:
    name: str
    pieces: tuple[Piece, ...]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=asdict).encode()).hexdigest()[:20]


def scratch_folder(config: ShardConfig) -> str:
    """Always a folder of this job's own, since it is deleted at the end."""
    output = storage.absolute(config.output)
    return f"{storage.absolute(config.scratch)}/bertscale-{digest(output)}" if config.scratch else f"{output}/scratch"


def plan_job(
    config: ShardConfig, sources: Sequence[Source], fingerprint: str
) -> tuple[ShardingJob, list[TokenizeTask]]:
    # Sizes are powers of two and ignore the number of workers, so that a second run mostly has the same tasks.
    total = 1 << sum(map(text_bytes, sources)).bit_length()
    task_bytes = min(max(total // 128, _MIN_TASK_BYTES), _MAX_TASK_BYTES)
    spill_tokens = min(max(task_bytes // 4, _MIN_SPILL_TOKENS), _MAX_SPILL_TOKENS)
    batches: list[list[Piece]] = []
    size = task_bytes
    for piece in (piece for source in sources for piece in split(source, task_bytes, total // 8)):
        piece_bytes = text_bytes(piece.source) // piece.parts
        if size + piece_bytes > task_bytes or not batches:
            batches.append([])
            size = 0
        batches[-1].append(piece)
        size += piece_bytes
    depends_on = [__version__, fingerprint, spill_tokens]
    depends_on += [config.language, config.max_length, config.pair_task == "sop", config.max_record_mb]
    tasks = [TokenizeTask(digest([depends_on, batch]), tuple(batch)) for batch in batches]
    name = digest([[task.name for task in tasks], config.recipe(), FAN_OUT])
    return ShardingJob(
        config, storage.absolute(config.output), scratch_folder(config), fingerprint, name, spill_tokens, FAN_OUT
    ), tasks
