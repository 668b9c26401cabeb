"""The longest example that a model was trained on, which may be far less than its positions allow."""

import logging

from bertscale.model.folder import ModelFolder

logger = logging.getLogger(__name__)


def after_training(trained_length: int | None, longest: int) -> int | None:
    """Return the trained length after examples of up to `longest` tokens. One that is not known stays so."""
    return None if trained_length is None else max(trained_length, longest)


class LengthWatch:
    """It warns, once, of an example that is longer than any that the model was trained on."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self._has_warned = False

    def see(self, length: int) -> None:
        trained = self._folder.trained_length
        if self._has_warned or not trained or length <= trained:
            return
        self._has_warned = True
        logger.warning(
            f"init={self._folder.source} was trained on at most {trained:,} tokens, and gets up to {length:,} here, so "
            f"it uses untrained positions. Keep to max_length={trained}, or first pretrain it on longer examples."
        )
