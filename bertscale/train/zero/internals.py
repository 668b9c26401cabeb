"""Where ZeRO keeps each parameter's fp32 weights and the loss scale. The one file that reads DeepSpeed's private state.

DeepSpeed's own checkpoints are pickles tied to the number of ranks and the stage, so ours are made from this table.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from bertscale.train.zero.flat_step import FlatGroup, FlatStep
from bertscale.train.zero.pieces import Piece


def bf16_groups(zero: Any) -> list[FlatGroup] | None:
    """Return the flat buffers of stage 1 in bf16, which is a class of its own, or None for any other optimizer."""
    if not hasattr(zero, "bf16_groups"):
        return None
    buffers = zero.bf16_groups, zero.bf16_groups_flat, zero.fp32_groups_gradients_flat, zero.fp32_groups_flat_partition
    return [FlatGroup(*group) for group in zip(*buffers, strict=True)]


def install(engine: Any, flat_step: FlatStep) -> None:
    """Leave the gradient to `flat_step`. The engine still calls the step, and runs its timers and its monitors."""
    engine.optimizer = flat_step
    engine.enable_backward_allreduce = False


def find_pieces(zero: Any, stage: int, parameters: dict[str, nn.Parameter], rank: int) -> dict[Tensor, list[Piece]]:
    """For each fp32 tensor that the optimizer updates on this rank, return the parameters that it is made of."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    if isinstance(zero, FlatStep):
        return {group.master: _flat_pieces(group, names, rank) for group in zero.groups}
    if stage == 3:
        groups = zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)
        return {flat: [_stage_3_piece(zero, p, names[id(p)], rank) for p in group] for flat, group in groups}
    groups = zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, strict=True)
    return {flat: [_mapped_piece(p, names[id(p)]) for p in group] for flat, group in groups}


def _flat_pieces(group: FlatGroup, names: dict[int, str], rank: int) -> list[Piece]:
    """The parameters are laid end to end, and that is cut into equal partitions."""
    partition_start = rank * len(group.master) if group.is_partitioned else 0
    offset = -partition_start  # where the next parameter starts, counted from the start of the partition
    pieces = []
    for parameter in group.parameters:
        start = max(offset, 0)
        size = min(offset + parameter.numel(), len(group.master)) - start
        name = names[id(parameter)]
        if size > 0:
            pieces.append(_piece(name, parameter.shape, start - offset, start, size))
        else:
            pieces.append(_piece(name, parameter.shape, 0, 0, 0))
        offset += parameter.numel()
    return pieces


def _mapped_piece(parameter: Any, name: str) -> Piece:
    """Stages 1 and 2 note on each parameter which of its elements are in this rank's partition."""
    mapping = parameter._hp_mapping
    if not mapping:
        return _piece(name, parameter.shape, 0, 0, 0)
    fragment = mapping.lp_fragment_address
    return _piece(name, parameter.shape, fragment.start, mapping.hp_fragment_address.start, fragment.numel)


def _stage_3_piece(zero: Any, parameter: Any, name: str, rank: int) -> Piece:
    """Every parameter is cut into equal parts, the last of them padded."""
    _, in_flat, part = zero.grad_position[zero.get_param_id(parameter)]
    start = min(rank * part, parameter.ds_numel)
    return _piece(name, parameter.ds_shape, start, in_flat, min(part, parameter.ds_numel - start))


def _piece(name: str, shape: tuple[int, ...], in_parameter: int, in_flat: int, size: int) -> Piece:
    return Piece(name, tuple(shape), slice(in_parameter, in_parameter + size), slice(in_flat, in_flat + size))


def share_process_group(deepspeed: Any) -> None:
    """DeepSpeed would clone the group, and its clone would time out after ten minutes whatever `faults.timeout` is."""
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD


def loss_scale_state(scaler: Any) -> dict[str, float]:
    return {"scale": float(scaler.cur_scale), "steps_since_overflow": scaler.cur_iter - scaler.last_overflow_iter - 1}


def restore_loss_scale(scaler: Any, state: dict[str, float]) -> None:
    scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = state["scale"], state["steps_since_overflow"], -1


def prepare_for_cpu(deepspeed: Any) -> None:
    # Each start would run the compiler to fill in this table, and the first would then spend 80 s building
    # deepspeed_shm_comm, the only kernel that it is read for. Training never calls that.
    deepspeed.ops.__compatible_ops__ = {}
    # DeepSpeed refuses fp16 where oneDNN has no kernels for it. Torch's own are slow but right, which lets a CPU
    # try out, or finish, an fp16 run.
    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() == "cpu":
        accelerator.is_fp16_supported = lambda: True


def config_words(deepspeed: Any) -> set[str]:
    """A superset of the top-level keys that DeepSpeed reads: it keeps no list of them."""
    runtime = deepspeed.runtime
    constants = [*vars(runtime.constants).values(), *vars(runtime.config).values()]
    sections = {
        "activation_checkpointing",
        "comms_logger",
        "csv_monitor",
        "flops_profiler",
        "tensorboard",
        "timers",
        "zero_optimization",
    }
    return {word for word in constants if isinstance(word, str) and word.isidentifier()} | sections
