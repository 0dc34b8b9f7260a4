"""The windows of a run: which train, which are held out, and the order of each epoch."""

import logging
from collections.abc import Sequence

import numpy as np

from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.settings import FinetuneSettings
from nbllm.text.batches import Window, in_groups, training_windows
from nbllm.text.reading import source_name
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

#: One to read and one to predict.
LEAST_TOKENS = 2


class TrainingData:
    def __init__(
        self,
        name: str,
        text: str,
        val_text: str | None,
        tokenizer: Tokenizer,
        context: int,
        settings: FinetuneSettings,
    ) -> None:
        self._settings, self.context = settings, context
        tokens = _tokenize(name, text, tokenizer, settings)
        if settings.val_file is not None and val_text is not None:
            held_out = _tokenize(source_name(settings.val_file), val_text, tokenizer, settings)
        else:
            tokens, held_out = np.split(tokens, [_training_share(name, len(tokens), settings.val_split)])
        self.training = training_windows(tokens, context, settings.stride or context, tokenizer.bos)
        self.held_out = training_windows(held_out, context, context, tokenizer.bos)
        #: The rows that a window needs: the context, unless the texts are shorter.
        self.window_length = max(window.length for window in self.training[:1] + self.held_out[:1])

        batch_size = settings.batch_size or context
        wanted = max(1, round(batch_size / context))
        if wanted * context != batch_size:
            log.info("A step is whole windows, so it has %d tokens, not %d.", wanted * context, batch_size)
        if (settings.stride or context) > context:
            log.warning("The stride is longer than a window, so the tokens between windows are not trained.")
        self.windows_per_step = min(wanted, len(self.training))
        self.steps_per_epoch = -(-len(self.training) // self.windows_per_step)
        self.steps = settings.steps or settings.epochs * self.steps_per_epoch
        self.epochs = -(-self.steps // self.steps_per_epoch)
        log.info(
            "%s tokens to train on and %s held out; %s steps of %s tokens.",
            *(f"{count:,}" for count in (len(tokens), len(held_out), self.steps)),
            f"{self.windows_per_step * self.training[0].length:,}",
        )

    def tokens_trained(self) -> int:
        whole_epochs, more_steps = divmod(self.steps, self.steps_per_epoch)
        last = [window for windows in self.epoch(whole_epochs)[:more_steps] for window in windows]
        return whole_epochs * sum(each.scored for each in self.training) + sum(each.scored for each in last)

    def epoch(self, number: int) -> list[Sequence[Window]]:
        """The windows of each step. The order depends only on the seed and the epoch."""
        windows = self.training
        if self._settings.shuffle:
            order = np.random.default_rng([self._settings.seed, number]).permutation(len(windows))
            windows = [windows[at] for at in order]
        return list(in_groups(windows, self.windows_per_step))


def _tokenize(name: str, text: str, tokenizer: Tokenizer, settings: FinetuneSettings) -> Array:
    if not text.strip():
        emptiness = "holds only white space" if text else "is empty"
        raise NbllmError(f"{name} {emptiness}. At least {LEAST_TOKENS} tokens of text are needed.")
    tokens = tokenizer.encode_document(text, settings.parse_special)
    if len(tokens) < LEAST_TOKENS:
        raise NbllmError(f"{name} has only {len(tokens)} of the {LEAST_TOKENS} tokens that are needed.")
    return tokens


def _training_share(name: str, tokens: int, val_split: float) -> int:
    held_out = max(LEAST_TOKENS, round(tokens * val_split)) if val_split else 0
    if tokens - held_out < LEAST_TOKENS:
        raise NbllmError(
            f"{name} has {tokens:,} tokens, and holding out {held_out:,} leaves nothing to train on: "
            f"at least {LEAST_TOKENS} are needed. Use a longer text or a lower -val-split."
        )
    return tokens - held_out
