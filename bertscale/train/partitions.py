"""Where ZeRO keeps each parameter's fp32 weights and the loss scale. The one file that reads DeepSpeed's private state.

DeepSpeed's own checkpoints are pickles tied to the number of ranks and the stage, so ours are made from this table.
"""

from typing import Any

from torch import Tensor, nn

from bertscale.train.optimizers import Piece


def find_pieces(zero: Any, stage: int, parameters: dict[str, nn.Parameter], rank: int) -> dict[Tensor, list[Piece]]:
    """For each fp32 tensor that the optimizer updates on this rank, the parameters that it is made of."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    if stage == 0:
        flats, groups = parameters.values(), [[parameter] for parameter in parameters.values()]
    elif stage == 3:
        flats, groups = zero.fp32_partitioned_groups_flat, zero.fp16_groups
    elif hasattr(zero, "bf16_groups"):  # stage 1 in bf16 is a class of its own
        flats, groups = zero.fp32_groups_flat_partition, zero.bf16_groups
    else:
        flats, groups = zero.single_partition_of_fp32_groups, zero.bit16_groups

    def piece(parameter: Any) -> Piece:
        start = size = in_flat = 0
        if stage == 0:
            size = parameter.numel()
        elif stage == 3:  # every parameter is cut into equal parts, the last of them padded
            _, in_flat, part = zero.grad_position[zero.get_param_id(parameter)]
            start = min(rank * part, parameter.ds_numel)
            size = min(part, parameter.ds_numel - start)
        elif mapping := parameter._hp_mapping:  # the parameters are laid end to end, and that is cut
            start, size = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            in_flat = mapping.hp_fragment_address.start
        shape = tuple(parameter.ds_shape if stage == 3 else parameter.shape)
        return Piece(names[id(parameter)], shape, slice(start, start + size), slice(in_flat, in_flat + size))

    return {flat: [piece(parameter) for parameter in group] for flat, group in zip(flats, groups, strict=True)}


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
