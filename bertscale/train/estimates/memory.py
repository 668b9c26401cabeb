"""How much memory a rank needs, estimated from the sizes of the model and of the examples."""

import math
from dataclasses import dataclass

from bertscale.config.loop import ZeroConfig
from bertscale.model.config import EncoderConfig
from bertscale.ops import vocabulary_loss
from bertscale.train.job import Job, Phase
from bertscale.train.zero.config import bucket_elements

HEADROOM = 0.8  # the share of memory that `auto` plans to fill: the rest is for fragmentation and for our error
MAX_TOKENS = {"cuda": 65536, "cpu": 4096}  # a larger micro-batch is no faster
RUNTIME_BYTES = {"cuda": 1.5e9, "cpu": 0.6e9}  # the libraries, and on CUDA the context


@dataclass(frozen=True)
class Footprint:
    """It estimates one rank's bytes on its device, in one phase."""

    job: Job
    phase: Phase
    zero: ZeroConfig
    activation_checkpointing: bool
    precision: str
    ranks: int
    device_type: str
    has_flash: bool  # without it, attention may hold a number for each pair of tokens

    def total(self, micro_batch_size: int) -> float:
        fixed = RUNTIME_BYTES[self.device_type] + self.model_states() + self.teacher() + self.checkpoint_copy()
        fixed += self._large_embedding_gradients()
        return fixed + micro_batch_size * self.activations()

    def largest_micro_batch(self, memory: float) -> int:
        """Return 0 if not even one example is likely to fit."""
        return max(0, math.floor((HEADROOM * memory - self.total(0)) / self.activations()))

    def best_micro_batch(self, memory: float) -> int:
        """Return what `auto` picks."""
        enough = MAX_TOKENS[self.device_type] // self.phase.max_length
        return max(1, min(self.largest_micro_batch(memory), enough))

    def model_states(self) -> float:
        """Count the weights, the gradients, the optimizer's state and DeepSpeed's buffers."""
        parameters = self.job.num_parameters
        if self.zero.stage == 0:
            casts = 0 if self.precision == "fp32" else 2
            return parameters * (20 + casts)  # fp32 weights, a pass's gradient, the gradients' sum, two moments

        is_cuda = self.device_type == "cuda"
        share = 1 / self.ranks
        weights = self._element_size * (share if self.zero.stage == 3 else 1)
        if self.zero.offload_parameters and is_cuda:
            weights = 0
        gradients = 4 + self._element_size if self.zero.stage == 1 else 4 * share
        optimizer = 0 if self.zero.offload_optimizer and is_cuda else 16 * share  # master weights, gradient, moments
        # Stages 2 and 3 make passing copies of the largest tensor, the word embeddings, as they reduce and gather it.
        config = self.job.encoder_config
        copies = 4 * (self.zero.stage - 1) * config.vocab_size * config.hidden_size
        return parameters * (weights + gradients + optimizer) + 4 * (2 * bucket_elements(parameters) + copies)

    def teacher(self) -> float:
        """Count a teacher's weights, which every rank holds whole at every stage."""
        return self._element_size * self.job.teacher.num_parameters if self.job.teacher else 0

    def checkpoint_copy(self) -> float:
        """Count this rank's share of the host memory that rank 0 saves from. On a CPU, the ranks draw on one memory."""
        return 0 if self.device_type == "cuda" else 12 * self.job.num_parameters / self.ranks

    def activations(self) -> float:
        """Count the bytes of one example."""
        config = self.job.encoder_config
        per_layer = self._layer_elements(config)
        if self.zero.stage == 0 and self.precision != "fp32":  # under autocast, norms work in fp32 and are cast after
            per_layer += 3 * config.hidden_size

        if self.activation_checkpointing:
            encoder: float = config.num_hidden_layers * config.hidden_size + per_layer
        else:  # the last layer is narrowed to its outputs, apart from keys and values
            last_layer = min(1, 2 * self.phase.output_share)
            encoder = (config.num_hidden_layers - 1 + last_layer) * per_layer
        backward = 2 * config.intermediate_size
        per_token = self._element_size * (encoder + backward) + self._logit_bytes_per_token()
        if teacher := self.job.teacher:  # it runs first, and holds no more than one layer's activations
            per_token = max(per_token, self._element_size * self._layer_elements(teacher.encoder_config))
        return self.phase.max_length * per_token

    def _layer_elements(self, config: EncoderConfig) -> int:
        scores = 0 if self.has_flash else config.num_attention_heads * self.phase.max_length
        return config.saved_activations + scores

    def _large_embedding_gradients(self) -> float:
        """Count two passing copies of the word embeddings' gradient, which a large vocabulary makes worth counting.

        The loss and the lookup each give a whole gradient, and the step makes a copy as it accumulates their sum.
        """
        config = self.job.encoder_config
        if not vocabulary_loss.is_chunked(config.vocab_size):
            return 0
        return 2 * self._element_size * config.vocab_size * config.hidden_size

    def _logit_bytes_per_token(self) -> float:
        if self.job.teacher is None:
            return self._plain_logit_bytes_per_token()
        # One chunk of both models' logits, its gradient, and three copies in fp32. Evaluation takes the plain loss.
        share = min(1, vocabulary_loss.CHUNK_SIZE / self.job.encoder_config.vocab_size)
        distilled = share * self.phase.logits_per_token * (3 * self._element_size + 12)
        return max(distilled, self._plain_logit_bytes_per_token())

    def _plain_logit_bytes_per_token(self) -> float:
        vocab_size = self.job.encoder_config.vocab_size
        if vocabulary_loss.is_chunked(vocab_size):  # one chunk's logits, the last one's, and the gradient in fp32
            share = vocabulary_loss.CHUNK_SIZE / vocab_size
            return share * self.phase.logits_per_token * (2 * self._element_size + 4)
        fp32_copies = 12 if self.device_type == "cuda" else 0  # on the plain path, which a run may fall back to
        return self.phase.logits_per_token * (self._element_size + fp32_copies)

    @property
    def _element_size(self) -> int:
        return 4 if self.precision == "fp32" else 2
