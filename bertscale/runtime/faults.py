"""What a user is told when a rank is lost, memory runs out or a job has to be ended by force."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch

from bertscale.errors import UserError
from bertscale.terminal import printable

RESUME = "Run the same command again to resume from the last checkpoint."


class RankLost(UserError):
    """Another rank has ended, or cannot be reached."""


def exit_now(message: str, status: int) -> NoReturn:
    """End the process from any thread, even if its log is a pipe that is full or closed."""

    def write() -> None:
        with suppress(OSError):
            os.write(2, printable(f"bertscale: {message}\n").encode())

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    writer.join(2)
    os._exit(status)


@contextmanager
def explaining_faults() -> Iterator[None]:
    """Turn the errors of torch that are the machine's fault, not the program's, into messages."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        first_line = str(error).strip().partition("\n")[0][:300]
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in first_line:
            raise UserError(
                f"Out of memory ({first_line.partition('. ')[0]}). Lower train.micro_batch_size, which does not change "
                "the result; or set train.activation_checkpointing=true, a higher zero.stage, or "
                "zero.offload_optimizer=true. `bertscale plan` estimates what fits."
            ) from error
        if "NCCL" in str(error):  # its first line is the same for every cause
            raise UserError(
                f"NCCL failed. Set NCCL_DEBUG=INFO to see why, and try `bertscale check` on the same nodes. {RESUME}\n"
                + str(error).strip()
            ) from error
        if isinstance(error, torch.distributed.DistError) or "gloo/transport" in first_line:
            raise RankLost(f"Another rank has died or cannot be reached. {RESUME} ({first_line})") from error
        raise
