"""Being told to stop: by a signal, by Ctrl-C, or by the end of a launcher.

Among the steps, the loop reads the request, saves and exits. Anywhere else there is nothing to save, so the work gets a
few seconds and is then broken off.
"""

import logging
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar

from bertscale.errors import Stopped
from bertscale.runtime.cluster import launcher_size
from bertscale.runtime.faults import RankLost, exit_now
from bertscale.runtime.launchers import Launchers
from bertscale.runtime.rendezvous import forbid_restarts

logger = logging.getLogger(__name__)

# A job script sets this to tell a person's stop, which is final, from the scheduler's.
STATUS_VARIABLE = "BERTSCALE_SIGINT_STATUS"
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_SECONDS_OF_GRACE = 3  # the other ranks may take two to hear of the request
_SECONDS_TO_UNWIND = 3
_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_OF_ONE_KEYPRESS = 0.1  # a wrapper such as `timeout` delivers one SIGINT twice
_STOPPING = "Stopping. A second Ctrl-C would end the job without saving."
_BROKEN_OFF = "Stopped while no step was under way, so none was lost. Run the same command to go on."
_INSISTED = "Interrupted twice, so nothing more was saved. Run the same command to resume from the last checkpoint."


class StopRequest:
    """It is true once this rank has been told to stop."""

    def __init__(self) -> None:
        self.is_deferred = False
        self.is_insistent = False  # Ctrl-C was pressed twice
        self._made_at = math.inf
        self._first_ctrl_c = math.inf

    def __bool__(self) -> bool:
        return self._made_at < math.inf

    def make(self) -> None:
        self._made_at = min(self._made_at, time.monotonic())

    def count_ctrl_c(self) -> None:
        self._first_ctrl_c = min(self._first_ctrl_c, time.monotonic())
        self.is_insistent = time.monotonic() - self._first_ctrl_c > _SECONDS_OF_ONE_KEYPRESS

    @property
    def is_by_person(self) -> bool:
        return self._first_ctrl_c < math.inf

    @property
    def is_overdue(self) -> bool:
        """Whether it has waited long enough for work that is no step, such as an evaluation."""
        return time.monotonic() - self._made_at > _SECONDS_OF_GRACE

    @property
    def exit_status(self) -> int:
        if self.is_insistent:
            return 128 + signal.SIGINT
        if self.is_by_person:
            return int(os.environ.get(STATUS_VARIABLE, Stopped.exit_status))
        return Stopped.exit_status

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, the caller acts on the request. If it raises, its cleaning up is not broken off either."""
        self.is_deferred = True
        yield
        if self:
            self._made_at = time.monotonic()  # the export has a grace of its own
        self.is_deferred = False


_current_request: ContextVar[StopRequest] = ContextVar("stop request")


@contextmanager
def stoppable() -> Iterator[StopRequest]:
    """Let the job inside be stopped. Off the main thread no signal is caught, and only a launcher's end stops it.

    Jobs inside another `stoppable` share its request, so one that comes too late for a job stops the next.
    """
    outer = _current_request.get(None)
    request = StopRequest() if outer is None else outer
    request.is_deferred = False
    token = _current_request.set(request)
    try:
        with _Listener(request).running() if outer is None else nullcontext():
            yield request
    except Stopped as stopped:
        stopped.exit_status = request.exit_status
        raise
    except (KeyboardInterrupt, RankLost) as error:
        # Outside the steps, a rank that is lost has merely stopped first. Among them, it has spoiled the save.
        is_failure = isinstance(error, RankLost) and request.is_deferred
        if not request or request.is_insistent or is_failure:
            raise
        broken_off = Stopped(_BROKEN_OFF)
        broken_off.exit_status = request.exit_status
        raise broken_off from error
    finally:
        _current_request.reset(token)
        if request.is_by_person:
            forbid_restarts()


class _Listener:
    """A thread hears the signals, since Python runs no handler while the main thread waits in a collective."""

    def __init__(self, request: StopRequest) -> None:
        self._request = request
        self._launchers = Launchers()
        self._signals = _catchable_signals()
        self._finished = threading.Event()
        self._should_raise = False

    @contextmanager
    def running(self) -> Iterator[None]:
        heard, wakeup = socket.socketpair()
        with heard, wakeup, ExitStack() as undo:
            if self._signals:
                wakeup.setblocking(False)
                undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno()))
            for number in self._signals:
                undo.callback(signal.signal, number, signal.signal(number, self._handle))
            thread = threading.Thread(target=self._listen, args=(heard,), name="stop", daemon=True)
            thread.start()
            try:
                yield
            finally:
                self._finished.set()
                wakeup.send(b"\0")
                thread.join()

    def _handle(self, number: int, frame: object) -> None:
        self._request.make()
        if self._should_raise and not self._finished.is_set():
            self._should_raise = False
            raise KeyboardInterrupt  # which no `except Exception` mistakes for a failure of its own

    def _listen(self, heard: socket.socket) -> None:
        request = self._request
        self._listen_until(heard, lambda: request.is_insistent or (request.is_overdue and not request.is_deferred))
        if not request.is_insistent and self._interrupt():
            # A lone process waits for no rank, and may be a notebook that should outlive one Ctrl-C.
            is_lone = request.is_by_person and launcher_size() == 1
            if self._should_raise and not is_lone:
                exit_now(_BROKEN_OFF, request.exit_status)
            self._listen_until(heard, lambda: request.is_insistent)
        if self._interrupt():
            exit_now(_INSISTED, request.exit_status)

    def _listen_until(self, heard: socket.socket, condition: Callable[[], bool]) -> None:
        while True:
            is_readable = select.select([heard], [], [], _SECONDS_BETWEEN_LOOKS)[0]
            numbers = set(heard.recv(256)) if is_readable else set()
            if signal.SIGINT in numbers:
                if not self._request.is_by_person:  # in a thread, since a log that nobody reads would block this one
                    threading.Thread(target=logger.info, args=(_STOPPING,), daemon=True).start()
                self._request.count_ctrl_c()
            if numbers.intersection(self._signals) or self._launchers.have_gone():
                self._request.make()
            if self._finished.is_set() or condition():
                return

    def _interrupt(self) -> bool:
        """Have the main thread raise `KeyboardInterrupt`, and return whether the job still runs a little later."""
        self._should_raise = True
        if self._signals and not self._finished.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        return not self._finished.wait(_SECONDS_TO_UNWIND)


def _catchable_signals() -> list[signal.Signals]:
    """A handler that was not set from Python could not be put back, so such a host keeps all of its own."""
    if threading.current_thread() is not threading.main_thread() or None in map(signal.getsignal, _SIGNALS):
        return []
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in _SIGNALS if not (number == signal.SIGHUP and is_under_nohup)]
