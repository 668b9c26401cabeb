"""The BERT encoder (Devlin et al., 2018), on a flat run of tokens with no padding."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.model.attention import attend
from bertscale.model.config import BertConfig, EncoderConfig
from bertscale.model.cpu_kernels import Embedding, LayerNorm, dropout, project_to_heads
from bertscale.model.packing import Packed, Spans
from bertscale.model.stack import LayerStack

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Embeddings(nn.Module):
    is_compilable = True

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.word = Embedding(config.vocab_size, config.hidden_size)
        self.position = Embedding(config.max_position_embeddings, config.hidden_size)
        self.segment = Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = config.hidden_dropout_prob

    def forward(self, input_ids: Tensor, token_type_ids: Tensor, position_ids: Tensor) -> Tensor:
        segments = token_type_ids.clamp(max=self.segment.num_embeddings - 1)  # some BERTs have only one
        x = self.word(input_ids) + self.segment(segments) + self.position(position_ids)
        return dropout(self.norm(x), self.dropout * self.training)


class Layer(nn.Module):
    is_compilable = True

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)
        self.attention_output = nn.Linear(config.hidden_size, config.hidden_size)
        self.attention_norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.up = nn.Linear(config.hidden_size, config.intermediate_size)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size)
        self.output_norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.activation = ACTIVATIONS[config.hidden_act]
        self.num_heads = config.num_attention_heads
        self.dropout = config.hidden_dropout_prob
        self.attention_dropout = config.attention_probs_dropout_prob

    def forward(self, x: Tensor, spans: Spans, read: Tensor | None, output_spans: Spans) -> Tensor:
        """The next hidden state of the rows in `read`, or of all."""
        if read is None:
            query, key, value = project_to_heads(x, [self.query, self.key, self.value], self.num_heads)
            output_spans = spans
        else:
            key, value = project_to_heads(x, [self.key, self.value], self.num_heads)
            x = x.index_select(0, read)
            query = self.query(x).unflatten(-1, (self.num_heads, -1))
        attended = attend(query, key, value, output_spans, spans, self.attention_dropout * self.training)
        rate = self.dropout * self.training
        x = self.attention_norm(x + dropout(self.attention_output(attended.flatten(1)), rate))
        return self.output_norm(x + dropout(self.down(self.activation(self.up(x))), rate))


class Encoder(LayerStack):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, tokens: Packed) -> Tensor:
        """The last hidden state of the tokens in `tokens.output_indices`: [outputs, hidden size]."""
        x = self.embeddings(tokens.input_ids, tokens.token_type_ids, tokens.position_ids)
        *layers, last = self.layers
        for layer in layers:
            x = self.run_layer(layer, x, tokens.spans, None, tokens.spans)
        # Nothing attends to the last layer's output, so it is computed only where it is read.
        return self.run_layer(last, x, tokens.spans, tokens.output_indices, tokens.output_spans)


class Pooler(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden: Tensor, tokens: Packed) -> Tensor:
        """One vector an example, from its first output, which must be [CLS]."""
        return self.dense(hidden.index_select(0, tokens.output_spans.cu_seqlens[:-1])).tanh()


def initialize(model: nn.Module, config: EncoderConfig) -> None:
    """The paper's initial weights, from torch's generator: a normal cut at two deviations, and zero biases."""
    deviation = config.initializer_range
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            nn.init.trunc_normal_(parameter, std=deviation, a=-2 * deviation, b=2 * deviation)
        else:
            nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
