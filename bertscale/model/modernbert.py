"""The ModernBERT encoder (Warner et al., 2024): rotary positions, pre-norm, GeGLU, local and global attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.model.attention import attend
from bertscale.model.config import ModernBertConfig
from bertscale.model.cpu_kernels import Embedding, LayerNorm, dropout, linear_in_halves
from bertscale.model.packing import Packed, Spans
from bertscale.model.stack import LayerStack


def rotation(tokens: Packed, head_size: int, theta: float) -> tuple[Tensor, Tensor]:
    """The cosine and the signed sine by which each token's queries and keys turn: [tokens, 1, head size], fp32."""
    device = tokens.position_ids.device
    frequencies = 1 / theta ** (torch.arange(0, head_size, 2, device=device) / head_size)
    angles = (torch.arange(tokens.spans.max_length, device=device)[:, None] * frequencies)[:, None, :]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1)[tokens.position_ids], torch.cat([-sin, sin], -1)[tokens.position_ids]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, -1), sin.to(x.dtype))


class Embeddings(nn.Module):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.word = Embedding(config.vocab_size, config.hidden_size)
        self.norm = LayerNorm(config.hidden_size, config.norm_eps, bias=False)
        self.dropout = config.embedding_dropout

    def forward(self, tokens: Packed) -> Tensor:
        return dropout(self.norm(self.word(tokens.input_ids)), self.dropout * self.training)


class Layer(nn.Module):
    is_compilable = True

    def __init__(self, config: ModernBertConfig, number: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        # The first layer's input was normalised by the embeddings.
        self.attention_norm = LayerNorm(hidden, config.norm_eps, bias=False) if number else None
        self.query_key_value = nn.Linear(hidden, 3 * hidden, bias=False)
        self.attention_output = nn.Linear(hidden, hidden, bias=False)
        self.feed_forward_norm = LayerNorm(hidden, config.norm_eps, bias=False)
        self.up = nn.Linear(hidden, 2 * config.intermediate_size, bias=False)
        self.down = nn.Linear(config.intermediate_size, hidden, bias=False)
        self.window = None if config.is_global(number) else config.local_attention // 2
        self.num_heads = config.num_attention_heads
        self.attention_dropout, self.dropout = config.attention_dropout, config.mlp_dropout

    def forward(
        self, x: Tensor, turn: tuple[Tensor, Tensor], spans: Spans, read: Tensor | None, output_spans: Spans
    ) -> Tensor:
        """The next hidden state of the rows in `read`, or of all."""
        projected = self.query_key_value(self.attention_norm(x) if self.attention_norm else x)
        query, key, value = projected.unflatten(-1, (3, self.num_heads, -1)).unbind(1)
        query, key, rate = rotate(query, *turn), rotate(key, *turn), self.attention_dropout * self.training
        if read is None:
            attended = attend(query, key, value, spans, spans, rate, self.window)
        elif self.window is None:
            attended = attend(query.index_select(0, read), key, value, output_spans, spans, rate)
        else:  # a window goes by row, so here the rows can only be narrowed after the attention
            attended = attend(query, key, value, spans, spans, rate, self.window).index_select(0, read)
        if read is not None:
            x = x.index_select(0, read)
        x = x + dropout(self.attention_output(attended.flatten(1)), rate)
        signal, gate = linear_in_halves(self.feed_forward_norm(x), self.up)
        return x + self.down(dropout(F.gelu(signal.contiguous()) * gate, self.dropout * self.training))


class Encoder(LayerStack):
    config: ModernBertConfig

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config, number) for number in range(config.num_hidden_layers))
        self.norm = LayerNorm(config.hidden_size, config.norm_eps, bias=False)

    def forward(self, tokens: Packed) -> Tensor:
        config, x = self.config, self.embeddings(tokens)
        head_size = config.hidden_size // config.num_attention_heads
        local, far = (
            rotation(tokens, head_size, theta) for theta in (config.local_rope_theta, config.global_rope_theta)
        )
        for number, layer in enumerate(self.layers):
            read = tokens.output_indices if number == len(self.layers) - 1 else None
            x = self.run_layer(
                layer, x, far if config.is_global(number) else local, tokens.spans, read, tokens.output_spans
            )
        return self.norm(x)
