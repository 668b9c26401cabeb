"""Where ranks meet: torch's key-value store, at the address that their launcher gives."""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from bertscale import rank_env
from bertscale.errors import Stopped, UserError

_LOOPBACK = "127.0.0.1"
_ALL_HERE = "all ranks are here"
_FINAL = "stopped by a person"
_SECONDS_BETWEEN_POLLS = 0.05
have_met = threading.Event()  # after that, a wait for the others is the fault of NCCL or gloo


def open_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Return, once all ranks are there, a store that they share and that holds nothing from an earlier attempt."""
    have_met.clear()
    store = _connect(rank, size, timeout)
    if rank == 0:  # only rank 0 has waited for all
        store.set(_ALL_HERE, "")
    store.wait([_ALL_HERE])
    have_met.set()
    return store


def _connect(rank: int, size: int, timeout: timedelta) -> dist.Store:
    if _is_one_node(size):
        listen_on_loopback()
    if _is_served_by_torchrun():
        store = _agent_store(timeout)
        if store.check([_FINAL]):
            raise Stopped("A person stopped this job, so it does not go on after torchrun's restart.")
        attempt = _open_attempt(store, size) if rank == 0 else _join_attempt(store)
        return dist.PrefixStore(f"attempt/{attempt}", store)
    if size == 1:
        return dist.HashStore()
    host, port = address()
    if _is_one_node(size):
        host = _LOOPBACK
    if rank != 0:
        return dist.TCPStore(host, port, size, timeout=timeout)
    listener = _listen(port, on_loopback=_is_one_node(size))
    return dist.TCPStore(host, port, size, is_master=True, timeout=timeout, master_listen_fd=listener.detach())


def listen_on_loopback() -> None:
    """Left to themselves, Gloo and NCCL would listen on the host's address."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")


def forbid_restarts() -> None:
    """`torchrun --max-restarts` starts the ranks again whatever their status, so leave word for the next ones."""
    if _is_served_by_torchrun():
        with suppress(dist.DistError):  # torchrun has gone already
            _agent_store(timedelta(seconds=1)).set(_FINAL, "")


def address() -> tuple[str, int]:
    if "MASTER_ADDR" not in os.environ and rank_env.is_started_by_mpi(os.environ):
        raise UserError(
            "mpirun does not tell the ranks where the first one is. Name its host: "
            "`mpirun -x MASTER_ADDR=HOST`, or with MPICH `-genv MASTER_ADDR HOST`."
        )
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UserError(
            f"WORLD_SIZE={os.environ['WORLD_SIZE']} asks for several ranks, but {missing[0]} is not set. "
            "Start them with deepspeed, torchrun, srun or mpirun, or unset WORLD_SIZE."
        )
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _is_served_by_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _agent_store(timeout: timedelta) -> dist.Store:
    """torchrun keeps it over restarts."""
    host, port = address()
    return dist.TCPStore(host, port, timeout=timeout)


def _is_one_node(size: int) -> bool:
    """The address decides only where the launcher does not: the first of several nodes may call itself localhost."""
    if on_node := os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE"):
        return int(on_node) == size
    return size == 1 or os.environ.get("MASTER_ADDR") in (_LOOPBACK, "localhost")


def _listen(port: int, on_loopback: bool) -> socket.socket:
    """Left to itself, the store would listen on every interface, whatever its address."""
    try:
        if on_loopback:
            return socket.create_server((_LOOPBACK, port))
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        raise UserError(
            f"Rank 0 cannot listen on port {port} ({os.strerror(error.errno or 0)}). If another job has it, choose "
            "another with the launcher's --master_port, or under srun with MASTER_PORT."
        ) from error


# After a restart the store still holds the addresses of the dead ranks, so each attempt needs keys of its own.
# TORCHELASTIC_RESTART_COUNT cannot name them: each node counts only the restarts that it caused.


def _open_attempt(store: dist.Store, size: int) -> int:
    attempt = store.add("attempts", 1)
    while store.add(f"attempt/{attempt}/joined", 0) < size - 1:
        time.sleep(_SECONDS_BETWEEN_POLLS)
    store.set(f"attempt/{attempt}/full", "")
    return attempt


def _join_attempt(store: dist.Store) -> int:
    """Join the newest attempt that has room, until one fills up. Only a living rank 0 can declare that."""
    joined = None
    while True:
        newest = store.add("attempts", 0)
        is_full = store.check([f"attempt/{newest}/full"])
        if is_full and newest == joined:
            return newest
        if not is_full and newest != joined:
            store.add(f"attempt/{newest}/joined", 1)
            joined = newest
        time.sleep(_SECONDS_BETWEEN_POLLS)
