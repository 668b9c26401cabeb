"""Making ranks of the processes that `srun` or `mpirun` starts with no launcher between."""

import os
import re
import zlib
from collections.abc import Mapping

_PORTS = range(20000, 30000)  # below those that Linux gives to outgoing connections
_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_PLACE_BY_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)
_JOB_BY_MPI = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID")


def become_rank() -> None:
    """If `srun` or `mpirun` started this process among others, set the variables that a launcher would have set."""
    os.environ.update(rank_variables(os.environ))


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return such a process's place in its job, or nothing for any other process. What the user has set stays."""
    # In an allocation, mpirun starts its daemons by srun, so its processes have the variables of a step too.
    variables = _mpi_variables(environment) if is_started_by_mpi(environment) else _slurm_variables(environment)
    size = variables.get("WORLD_SIZE", "1")
    has_other_ranks = environment.get("WORLD_SIZE", size) != size  # by a launcher inside the task, or by the user
    if size == "1" or has_other_ranks:
        return {}
    return {name: value for name, value in variables.items() if name not in environment}


def is_started_by_mpi(environment: Mapping[str, str]) -> bool:
    return bool(_mpi_place(environment))


def _mpi_place(environment: Mapping[str, str]) -> dict[str, str]:
    for names in _PLACE_BY_MPI:
        if all(name in environment for name in names):
            return {ours: environment[theirs] for ours, theirs in zip(_PLACE, names, strict=True)}
    return {}


def _mpi_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """MPI does not say where rank 0 is, so on several nodes the user must."""
    place = _mpi_place(environment)
    address = {"MASTER_ADDR": "127.0.0.1"} if place["LOCAL_WORLD_SIZE"] == place["WORLD_SIZE"] else {}
    job = next((environment[name] for name in _JOB_BY_MPI if name in environment), "")
    return place | address | {"MASTER_PORT": _port(job)}


def _slurm_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """A batch script and `salloc`'s shell have SLURM_NTASKS too, but only a task has the variables of a step."""
    is_interactive = "SLURM_PTY_PORT" in environment  # under `srun --pty bash`, only one task gets what is typed
    if environment.get("SLURM_STEP_NUM_TASKS", "1") == "1" or is_interactive:
        return {}
    tasks_by_node = _expand_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks_by_node[int(environment["SLURM_NODEID"])]),
        "MASTER_ADDR": _first_host(environment["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": _port(f"{environment['SLURM_JOB_ID']}.{environment['SLURM_STEP_ID']}"),
    }


def _port(job: str) -> str:
    """Several jobs may share a node."""
    return str(_PORTS[zlib.crc32(job.encode()) % len(_PORTS)])


def _expand_counts(counts: str) -> list[int]:
    """Turn `8(x2),4` into [8, 8, 4]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _first_host(hosts: str) -> str:
    """Turn `gpu[07-09,12],cpu3` into `gpu07`. `scontrol` could, but a container seldom has it."""
    firsts = re.sub(r"\[(\d+)[^]]*]", r"\1", hosts)
    return firsts.partition(",")[0]
