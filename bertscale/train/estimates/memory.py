"""How much memory a rank needs, estimated from the model's shape, and the micro-batch that follows from it."""

import math
from dataclasses import dataclass

from bertscale.config.loop import LoopConfig, ZeroConfig
from bertscale.model.attention import has_flash
from bertscale.model.config import EncoderConfig
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.hardware import DTYPES, device_name, usable_memory
from bertscale.train.estimates.costs import num_parameters
from bertscale.train.job import Job, Phase
from bertscale.train.zero.config import bucket_elements

HEADROOM = 0.8  # the share of memory that `auto` plans to fill: the rest is for fragmentation and for our error
MAX_TOKENS = {"cuda": 65536, "cpu": 4096}  # a larger micro-batch is no faster
RUNTIME_BYTES = {"cuda": 1.5e9, "cpu": 0.6e9}  # the libraries, and on CUDA the context


@dataclass(frozen=True)
class Footprint:
    """One rank's bytes on its device."""

    shape: EncoderConfig
    zero: ZeroConfig
    precision: str
    ranks: int
    device_type: str
    activation_checkpointing: bool
    length: int  # of an example
    mask_rate: float
    has_flash: bool  # without it, attention may hold a number for each pair of tokens

    @property
    def _width(self) -> int:
        return 4 if self.precision == "fp32" else 2

    def model_states(self) -> float:
        """Weights, gradients, optimizer state and DeepSpeed's buffers."""
        size, zero, share = num_parameters(self.shape), self.zero, 1 / self.ranks
        on_cuda = self.device_type == "cuda"
        if zero.stage == 0:  # fp32 weights, gradients, a flat copy of those to reduce, moments, and autocast's casts
            return size * (20 + (2 if self._width == 2 else 0))
        weights = self._width * (1 if zero.stage < 3 else 0 if zero.offload_parameters and on_cuda else share)
        gradients = 4 + self._width if zero.stage == 1 else 4 * share
        optimizer = 0 if zero.offload_optimizer and on_cuda else 16 * share  # master weights, their gradient, moments
        # Stages 2 and 3 make passing copies of the largest tensor, the word embeddings, as they reduce and gather it.
        buffers = 2 * bucket_elements(size) + 4 * (zero.stage - 1) * self.shape.vocab_size * self.shape.hidden_size
        return size * (weights + gradients + optimizer) + 4 * buffers

    def activations(self) -> float:
        """For one example."""
        shape, hidden = self.shape, self.shape.hidden_size
        layer = shape.saved_activations
        if not self.has_flash:
            layer += shape.num_attention_heads * self.length
        if self.zero.stage == 0 and self._width == 2:  # under autocast the norms work in fp32, and are cast after
            layer += 3 * hidden
        if self.activation_checkpointing:
            encoder: float = shape.num_hidden_layers * hidden + layer
        else:  # in pretraining the last layer is narrowed
            encoder = (shape.num_hidden_layers - 1 + (min(1, 2 * self.mask_rate) or 1)) * layer
        backward = 2 * shape.intermediate_size
        logits = self.mask_rate * shape.vocab_size * (self._width + (12 if self.device_type == "cuda" else 0))
        return self.length * (self._width * (encoder + backward) + logits)

    def total(self, micro_batch_size: int) -> float:
        return RUNTIME_BYTES[self.device_type] + self.model_states() + micro_batch_size * self.activations()

    def largest_micro_batch(self, memory: float) -> int:
        """0 if not even one example is likely to fit."""
        return max(0, math.floor((HEADROOM * memory - self.total(0)) / self.activations()))

    def best_micro_batch(self, memory: float) -> int:
        """What `auto` picks."""
        fits = self.largest_micro_batch(memory)
        return max(1, min(fits, MAX_TOKENS[self.device_type] // self.length))


def choose_micro_batch_sizes(
    job: Job, config: LoopConfig, cluster: Cluster, precision: str, chosen: dict[str, int]
) -> list[int]:
    """One for each phase. What `auto` picks is noted in `chosen`, and kept on the same ranks: dropout depends on it."""
    device, zero, recompute = cluster.device, config.zero, config.train.activation_checkpointing
    flash = has_flash(
        device, DTYPES[precision], job.encoder_config.hidden_size // job.encoder_config.num_attention_heads
    )

    def choose(phase: Phase) -> int:
        size, length = phase.micro_batch_size, phase.max_length
        if size == "auto":
            where = precision, cluster.size, device.type, recompute
            needs = Footprint(job.encoder_config, zero, *where, length, phase.mask_rate, flash)
            setting = (length, cluster.size, device_name(device), precision, *vars(zero).values(), recompute)
            mine = " ".join(map(str, setting)), needs.best_micro_batch(usable_memory(device))
            keys, sizes = zip(*cluster.gather(mine), strict=True)
            size = chosen.setdefault(keys[0], min(sizes))
        return min(size, -(-phase.batch_size // cluster.size))

    return [choose(phase) for phase in job.phases]
