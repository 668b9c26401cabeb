"""The matching head: an attention head that starts out looking from a token to its twins, the other copies of it."""

import torch
from torch import Tensor

# The attention logit that a token gives a twin, on average. It gives itself and any other token about 0.
TWIN_LOGIT = 9.0


@torch.no_grad()
def set_matching_head(query: Tensor, key: Tensor, by_word: Tensor, by_place: Tensor, input_std: float = 1.0) -> None:
    """Overwrite the first head in the weights of a layer's queries and keys, which are [hidden, hidden].

    Each dimension of the head reads the input's coordinate of the same number, and two masks over them give it a role.
    In `by_word`, a token and its twins look alike wherever they stand, and there the key equals the query. That alone
    would draw a token most to itself. So in `by_place`, where only a token and itself look alike, the key is the
    query's negative. The other dimensions start at zero.
    """
    head_size = len(by_word)
    signs = by_word.float() - by_place.float()  # [head size]
    dimensions_in_role = torch.where(by_word, by_word.sum(), by_place.sum())
    gains = (TWIN_LOGIT * head_size**0.5 / dimensions_in_role).sqrt() / input_std  # attention divides by that root
    reads = torch.eye(head_size, query.shape[1]) * gains[:, None]  # [head size, hidden]
    query[:head_size] = signs.abs()[:, None] * reads
    key[:head_size] = signs[:, None] * reads
