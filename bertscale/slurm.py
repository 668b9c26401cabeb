"""Making ranks of the tasks that `srun` starts with no launcher between."""

import os
import re
import zlib
from collections.abc import Mapping

_PORTS = range(20000, 30000)  # below those that Linux gives to outgoing connections


def become_rank() -> None:
    """If this process is one of `srun`'s tasks, set the variables that a launcher would have set."""
    os.environ.update(rank_variables(os.environ))


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a task's place in its job step, or nothing for any other process. What the user has set stays."""
    if not _is_one_of_several_tasks(environment):
        return {}
    tasks_by_node = _expand_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
    step = f"{environment['SLURM_JOB_ID']}.{environment['SLURM_STEP_ID']}"
    variables = {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(tasks_by_node[int(environment["SLURM_NODEID"])]),
        "MASTER_ADDR": _first_host(environment["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": str(_PORTS[zlib.crc32(step.encode()) % len(_PORTS)]),  # several steps may share a node
    }
    return {name: value for name, value in variables.items() if name not in environment}


def _is_one_of_several_tasks(environment: Mapping[str, str]) -> bool:
    """A batch script and `salloc`'s shell have SLURM_NTASKS too, but only a task has the variables of a step."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
    is_interactive = "SLURM_PTY_PORT" in environment  # under `srun --pty bash`, only one task gets what is typed
    has_other_ranks = environment.get("WORLD_SIZE", tasks) != tasks  # by a launcher inside the task, or by the user
    return tasks != "1" and not is_interactive and not has_other_ranks


def _expand_counts(counts: str) -> list[int]:
    """Turn `8(x2),4` into [8, 8, 4]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _first_host(hosts: str) -> str:
    """Turn `gpu[07-09,12],cpu3` into `gpu07`. `scontrol` could, but a container seldom has it."""
    firsts = re.sub(r"\[(\d+)[^]]*]", r"\1", hosts)
    return firsts.partition(",")[0]
