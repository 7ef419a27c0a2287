"""The rank and world size of this process, as set by srun, torchrun or bertmill's launcher."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    node_count: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        """Read torchrun's environment variables, or else srun's. Without either, the process is the only rank."""
        environment = os.environ
        srun_context = cls._from_srun_environment()
        if not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= environment.keys():
            return srun_context
        world_size = int(environment["WORLD_SIZE"])
        if "LOCAL_WORLD_SIZE" in environment:
            node_count = math.ceil(world_size / int(environment["LOCAL_WORLD_SIZE"]))
        else:
            # enroot's PyTorch hook derives the other three variables from srun's, but not this one.
            node_count = min(srun_context.node_count, world_size)
        return cls(
            rank=int(environment["RANK"]),
            world_size=world_size,
            local_rank=int(environment["LOCAL_RANK"]),
            node_count=node_count,
        )

    @classmethod
    def _from_srun_environment(cls) -> Self:
        environment = os.environ
        # Only srun sets the job step's variables.
        if "SLURM_STEP_NUM_TASKS" not in environment or _is_started_from_interactive_shell():
            return cls()
        return cls(
            rank=int(environment["SLURM_PROCID"]),
            world_size=int(environment["SLURM_STEP_NUM_TASKS"]),
            local_rank=int(environment["SLURM_LOCALID"]),
            node_count=int(environment["SLURM_STEP_NUM_NODES"]),
        )

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0, the only rank that writes files and logs."""
        return self.rank == 0

    @property
    def local_world_size(self) -> int:
        return math.ceil(self.world_size / self.node_count)

    def to_environment(self) -> dict[str, str]:
        """Return the environment variables that torchrun would set for this rank."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
        }


def _is_started_from_interactive_shell() -> bool:
    """Return whether this process descends from the shell of `srun --pty`, whose other tasks do not run the command.

    An srun step that the shell starts inherits SLURM_PTY_PORT, but its tasks have no controlling terminal.
    """
    task_pid = os.environ.get("SLURM_TASK_PID", "self")
    if "SLURM_PTY_PORT" not in os.environ or task_pid == str(os.getpid()):
        return False
    # A Jupyter kernel detaches from the shell's terminal, and a container's PID namespace may hide the shell.
    return _has_controlling_terminal(task_pid) or _has_controlling_terminal("self")


def _has_controlling_terminal(pid: str) -> bool:
    try:
        process_status = Path("/proc", pid, "stat").read_bytes()
    except OSError:
        return False
    # The fields after the parenthesized command name are state, ppid, pgrp, session and tty_nr.
    return process_status.rpartition(b")")[2].split()[4] != b"0"
