"""A model that is loaded and ready to continue a list of tokens."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

from nbllm.dtypes import Array
from nbllm.evaluation.budget import Budget, start
from nbllm.evaluation.preparation import EFFICIENT_ROWS
from nbllm.evaluation.scoring import NotFiniteError
from nbllm.formats.model_file import ModelFile
from nbllm.generation.sampling import Sampler
from nbllm.models.decoder import Decoder
from nbllm.models.weights import Tuning
from nbllm.settings import MachineSettings
from nbllm.text.batches import in_groups


class Writer:
    def __init__(
        self,
        model: ModelFile,
        tuning: Tuning,
        context: int,
        prompt_tokens: int,
        settings: MachineSettings,
        quietly: bool = False,
    ) -> None:
        """It is planned for prompts of `prompt_tokens`, and texts of `context` in all."""
        budget, limits = Budget(settings), [EFFICIENT_ROWS, EFFICIENT_ROWS // 8]
        if settings.micro_batch_size is not None:
            limits = [settings.micro_batch_size or prompt_tokens]
        sizes = (math.ceil(prompt_tokens / math.ceil(prompt_tokens / limit)) for limit in limits)
        choice = budget.choose(Decoder(model, tuning, context, rows) for rows in sizes)
        choice = budget.checked(choice, lambda: "Lower -n or -c, or use a smaller quantization.")
        self._decoder, self.program = choice.work, start(choice, quietly)
        self.cache = self._decoder.cache
        #: The tokens whose keys and values are in the cache.
        self.tokens: list[int] = []
        #: In the model: for the prompt, and then for each later token.
        self.seconds: list[float] = []

    def _read(self, tokens: Sequence[int]) -> Array:
        for stretch in in_groups(tokens, self._decoder.rows):
            logits = self._decoder.run(self.program, stretch, len(self.tokens))
            self.tokens += stretch
        return logits

    def continuation(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        cached: int = 0,
        before_last: Callable[[], object] | None = None,
    ) -> Iterator[int]:
        """The first `cached` tokens are in the cache already. The caller stops within the context.

        `before_last` is called when all of the prompt but its last token has just been added to the cache.
        """
        self.tokens, self.seconds, new = list(prompt[:cached]), [], prompt[cached:]
        while True:
            started = time.perf_counter()
            if before_last and len(new) > 1:
                self._read(new[:-1])
                before_last()
                new = new[-1:]
            logits = self._read(new)
            if not math.isfinite(logits.min() + logits.max()):
                raise NotFiniteError("The model's logits are not finite: its weights are damaged.")
            new = [sampler.choose(logits, self.tokens)]
            self.seconds.append(time.perf_counter() - started)
            yield new[0]
