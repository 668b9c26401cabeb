"""The processes above a rank whose end means that nobody runs the job any more."""

import os
import re
import select
from contextlib import suppress

import psutil

from bertscale.ssh import HOLDS_INPUT

_LAUNCHER = re.compile(r"\b(deepspeed(\.launcher\.\w+)?|torchrun|torch\.distributed\.run)$")
_NODE_LAUNCHER = "deepspeed.launcher.launch"  # each node has one, started by `deepspeed` itself or through ssh
_STDIN = 0
_STDOUT = 1


class Launchers:
    """The `deepspeed` command passes no signal on, and nor does ssh. They would leave their ranks running for days."""

    def __init__(self) -> None:
        self._processes: list[psutil.Process] = []
        self._is_below_ssh = False
        with suppress(psutil.Error):
            for process in psutil.Process().parents():
                program = _program(process)
                if not _LAUNCHER.search(program):
                    break
                self._processes.append(process)
                self._is_below_ssh = program == _NODE_LAUNCHER  # unless the `deepspeed` command comes next
        self._had_input = HOLDS_INPUT in os.environ or not _is_hung_up(_STDIN)
        if self._is_below_ssh and not self._had_input:
            print(flush=True)  # ssh closes our output only once it has failed to pass something on

    def have_gone(self) -> bool:
        return not all(map(is_alive, self._processes)) or (self._is_below_ssh and self._has_caller_gone())

    def _has_caller_gone(self) -> bool:
        """ssh and sshd outlive pdsh or `bertscale launch`, but the input that it held open ends.

        An input that had ended before this process looked proves nothing, since `ssh -n` gives none.
        """
        return _is_hung_up(_STDIN) and (self._had_input or _is_hung_up(_STDOUT))


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _program(process: psutil.Process) -> str:
    """Return the script or module that a Python process runs."""
    return next((word for word in process.cmdline()[1:] if not word.startswith("-")), "")


def _is_hung_up(descriptor: int) -> bool:
    """Whether it is a pipe or a socket whose other end is closed."""
    poll = select.poll()
    poll.register(descriptor)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))
