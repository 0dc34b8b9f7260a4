"""A model with its adapters, its tokenizer and its devices. Whatever asks a model a question takes one."""

import copy
import functools
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import date
from pathlib import Path

import numpy as np

from nbllm import file_guards
from nbllm.backends.cpu.gemm.micro_kernels import fastest_products
from nbllm.backends.cpu.gemm.panels import KeptWeights
from nbllm.datasets.chat.template import ChatTemplate, given_template
from nbllm.datasets.pack.preparation import model_length
from nbllm.datasets.pack.windows import Windows
from nbllm.formats.adapter import Adapter
from nbllm.formats.model_file import ModelFile
from nbllm.formats.snapshot import content_digest, digest
from nbllm.inference.generator import Generator, load_generator
from nbllm.inference.kept_replies import KeptReplies
from nbllm.inference.sampling import Chooser, Recorder, greedy_sampler
from nbllm.inference.scoring import Scorer, TokenLosses
from nbllm.models.blocks.rotary import CONTEXT_UNIT
from nbllm.models.body import Body
from nbllm.models.lora import chat_format_of
from nbllm.models.weights import Tuning, Weights
from nbllm.planning.budget import Budget
from nbllm.progress import OnProgress, Progress
from nbllm.runtime.precision import EXACT, Precision
from nbllm.settings import BatchSettings, MachineSettings, ReadingSettings
from nbllm.settings.base import options_of
from nbllm.text.tokenizer import Tokenizer

#: A model that stays in memory plans for at least so many tokens, so that most calls fit its first plan.
RESIDENT_CONTEXT = 2048


def quick_precision(model: ModelFile, allows_int8: bool = True) -> Precision:
    """The CPU's fastest products for the model. docs/performance.md says how far they move a score."""
    products = fastest_products(model.is_quantized and allows_int8)
    return Precision(products, products)


class _Slot[Part]:
    """Keeps one part between calls. A call takes it out, so no two threads ever share it."""

    def __init__(self, close: Callable[[Part], object] = lambda _: None) -> None:
        self._kept: deque[tuple[str, Part]] = deque()
        self._close = close

    def take(self, key: str) -> Part | None:
        """Gives the part if it was kept under this key. Any other is closed."""
        with suppress(IndexError):
            while True:
                kept_key, part = self._kept.pop()
                if kept_key == key:
                    return part
                self._close(part)
        return None

    def put(self, key: str, part: Part) -> None:
        self.clear()
        self._kept.append((key, part))

    def clear(self) -> None:
        self.take("")


class _Resident:
    """What a model keeps between calls while it stays in memory."""

    def __init__(self) -> None:
        self.watches = file_guards.current_watches()
        self.generator = _Slot[Generator]()
        self.template = _Slot(ChatTemplate.close)
        weakref.finalize(self, self.template.clear)


class LoadedModel:
    """A model that a job takes in place of a path. Its attributes and methods are internal."""

    def __init__(
        self,
        name: str,
        file: ModelFile,
        settings: MachineSettings,
        adapters: Sequence[Adapter] = (),
        *,
        is_side_work: bool = False,
        tokenizer: Tokenizer | None = None,
        cpu_default: Precision = EXACT,
    ) -> None:
        """Side work, such as a job's checks, keeps to --max-memory if it can, but does not fail for it."""
        self.name = name
        self.file = file
        self.settings = settings
        self.tuning = Tuning(adapters)
        self._is_side_work = is_side_work
        #: What --matmul auto means on the CPU.
        self.cpu_default = cpu_default
        #: Its weights as a run has packed them, or as it has for replies if it `stays_packed`.
        self.packed: KeptWeights | None = None
        self.stays_packed = False
        self._resident: _Resident | None = None
        if tokenizer:
            self.tokenizer = tokenizer

    def __repr__(self) -> str:
        return f"<LoadedModel {self.name}>"

    @property
    def paths(self) -> list[Path]:
        return [*self.file.paths, *(path for each in self.tuning.adapters for path in each.file.paths)]

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in set(self.paths))

    @functools.cached_property
    def served(self) -> ModelFile:
        """The file with the chat template and the defaults that it and its adapters were trained with."""
        return chat_format_of(self.file, self.tuning.adapters).applied_to(self.file)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.served)

    @functools.cached_property
    def file_digest(self) -> str:
        """Identifies the file by its contents, which it reads in full."""
        return content_digest(self.file)

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.file_digest, self.tuning.adapter_digests())

    def release_packed(self) -> None:
        if self.packed:
            self.packed.release()
        self.packed = None

    def new_weights(self) -> Weights:
        return Weights(self.file, self.tuning)

    def stay_in_memory(self) -> None:
        """Makes the model keep its tokenizer, its chat template and its program for `generate`."""
        self.tokenizer = Tokenizer(self.served)
        self._resident = _Resident()

    def for_job(self, settings: MachineSettings) -> "LoadedModel":
        """Gives the same model on the devices of a new job, which then guards its files."""
        if self._resident:
            file_guards.watch_again(self._resident.watches)
        model = copy.copy(self)
        model.settings = settings
        return model

    def _budget(self) -> Budget:
        if self._resident:  # the new program needs its memory
            self._resident.generator.clear()
        return Budget(
            self.settings, cpu_default=self.cpu_default, is_strict=not self._is_side_work, packed=self.packed
        )

    @contextmanager
    def chat_template(self, settings: ReadingSettings) -> Iterator[ChatTemplate]:
        key = digest(given_template(settings), settings.chat_template_kwargs, date.today())
        kept = self._resident.template.take(key) if self._resident else None
        template = kept or ChatTemplate(self.served, self.tokenizer, settings, date.today())
        with ExitStack() as stack:
            stack.callback(template.close)
            yield template
            if self._resident:
                stack.pop_all()
                self._resident.template.put(key, template)

    def scorer(
        self,
        windows: Windows,
        context: int,
        with_logits: bool = False,
        reference: Scorer | None = None,
        losses_of: Callable[[Body], TokenLosses] = TokenLosses,
    ) -> Scorer:
        settings = self.settings
        assert isinstance(settings, BatchSettings)
        return Scorer(
            self.new_weights, self._budget(), windows, context, settings, with_logits, reference, losses_of
        )

    @contextmanager
    def generator(self, context: int, prompt_tokens: int) -> Iterator[Generator]:
        """Lends a generator for one text of up to `context` tokens."""
        if self._resident is None:
            yield load_generator(self.new_weights(), context, prompt_tokens, self._budget())
            return
        # The context chooses LongRoPE's factors, so there a plan serves only the contexts of its own unit.
        units = math.ceil(context / CONTEXT_UNIT) if "rope_factors_long.weight" in self.file.tensors else 0
        key = digest(units, [getattr(self.settings, name) for name in options_of(MachineSettings)])
        generator = self._resident.generator.take(key)
        if generator is None or generator.context < context:
            del generator  # its memory is needed now
            wanted = units * CONTEXT_UNIT or max(RESIDENT_CONTEXT, 2 * context)
            roomy = max(context, min(wanted, model_length(self.file)))
            generator = load_generator(
                self.new_weights(), context, prompt_tokens, self._budget(), roomy_context=roomy
            )
        yield generator
        self._resident.generator.put(key, generator)

    def write_replies(
        self,
        prompts: Sequence[Sequence[int]],
        limit: int | Sequence[int],
        samplers: Sequence[Chooser] | None = None,
        on_progress: OnProgress | None = None,
        quietly: bool = True,
        kept: KeptReplies | None = None,
        sampling: object = None,
    ) -> list[list[int]]:
        """Answers many prompts at once, by default greedily. A reply that ends has its end marker.

        Each reply is added to `kept`, and those that it has already are not written again. `sampling` must
        then be a JSON value that tells these samplers from any that would choose otherwise.
        """
        key = digest(self.digest, prompts, limit, self.settings.matmul, sampling) if kept else ""
        samplers = samplers or [greedy_sampler(self.tokenizer)] * len(prompts)
        noted = [each.losses if isinstance(each, Recorder) else [] for each in samplers]
        replies = {}
        for number, (tokens, losses) in (kept.finished(key) if kept else {}).items():
            replies[number] = tokens
            noted[number] += losses
        missing = [number for number in range(len(prompts)) if number not in replies]
        if missing:
            # The plan is for all the prompts, since with LongRoPE the context changes the arithmetic.
            longest = max(map(len, prompts))
            limits = np.broadcast_to(limit, len(prompts)).tolist()
            longest_whole = max(len(prompt) + most for prompt, most in zip(prompts, limits, strict=True))
            context = max(longest, min(model_length(self.file), longest_whole - 1))
            generator = load_generator(
                self.new_weights(), context, longest, self._budget(), len(prompts), quietly
            )
            if self.stays_packed:
                self.packed = self.packed or generator.packed
            started = time.perf_counter()

            def on_ended(place: int, tokens: list[int]) -> None:
                replies[missing[place]] = tokens
                if kept:
                    kept.add(key, missing[place], tokens, noted[missing[place]])
                if on_progress:
                    waiting = len(prompts) - len(replies)
                    left = (time.perf_counter() - started) / (len(missing) - waiting) * waiting
                    on_progress(
                        Progress(phase="answer", done=len(replies), total=len(prompts), seconds_left=left)
                    )

            asked = [prompts[number] for number in missing]
            choosers = [samplers[number] for number in missing]
            own_limits = [limits[number] for number in missing]
            generator.continuations(asked, choosers, own_limits, self.tokenizer.end_ids, on_ended)
        return [replies[number] for number in range(len(prompts))]
