"""The settings of a fine-tuning run."""

import functools
import math
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

from nbllm.errors import SettingError
from nbllm.settings.base import (
    CHANGEABLE,
    FILE,
    FIXED,
    SEED,
    SHARE,
    Count,
    DataSource,
    File,
    Rule,
    compiled,
    count,
    one_of,
    option,
    options_of,
)
from nbllm.settings.flag_names import naming_settings
from nbllm.settings.rewards import RewardSettings
from nbllm.settings.running import (
    PART,
    HeldOutSettings,
    RunSettings,
    data_option,
    judging_option,
    machine_option,
)
from nbllm.settings.stepping import POSITIVE, SteppingSettings, steps_option
from nbllm.settings.writing import FILE_TYPES, MODELFILE

#: Each class is named and not imported, so that --help needs no NumPy.
OPTIMIZERS = {
    "adamw": "nbllm.training.optimizers.first_order:AdamW",
    "sgd": "nbllm.training.optimizers.first_order:Sgd",
    "adamw8bit": "nbllm.training.optimizers.first_order:AdamW8bit",
    "adafactor": "nbllm.training.optimizers.first_order:Adafactor",
    "lbfgs": "nbllm.training.optimizers.lbfgs:Lbfgs",
}
#: The ways of learning, by the names that --objective takes.
METHODS = {
    "sft": "nbllm.methods.supervised:Supervised",
    "distill": "nbllm.methods.distillation:Distillation",
    "facts": "nbllm.methods.facts:Facts",
    "dpo": "nbllm.methods.preferences:Dpo",
    "orpo": "nbllm.methods.preferences:Orpo",
    "kto": "nbllm.methods.preferences:Kto",
    "grpo": "nbllm.methods.rewards:Grpo",
}
LINE_SEARCHES = ("armijo", "wolfe", "strong-wolfe")
SCHEDULES = ("constant", "linear", "cosine", "exponential")
TRAINED_TYPES = ("f32", "bf16")
DEFAULT_LORA_RANK = 16
DEFAULT_REPLAY = 0.1
DEFAULT_OUTPUT = "finetuned-model.gguf"
DEFAULT_ADAPTER = "finetuned-lora.gguf"


def _parse_rate(text: str) -> float | str:
    try:
        return "auto" if text.lower() == "auto" else float(text)
    except ValueError:
        raise ValueError(f"must be a number or auto, not {text!r}") from None


def _parse_patterns(texts: Sequence[str]) -> tuple[str, ...]:
    """A comma within braces or brackets belongs to its pattern."""
    parts = (part.strip() for text in texts for part in re.split(r",(?![^{\[]*[}\]])", text))
    return tuple(filter(None, parts)) or tuple(texts)


def _parse_mix(texts: Sequence[str]) -> tuple[tuple[str, float], ...]:
    entries = []
    for source, _, share in (text.rpartition(":") for text in texts):
        if not source or not re.fullmatch(r"\d*\.?\d+%?", share):
            raise ValueError("must be FILE:SHARE, such as general.jsonl:0.2")
        entries.append((source, float(share.rstrip("%")) / (100 if share.endswith("%") else 1)))
    return tuple(entries)


def _is_mix(entries: Sequence[Any]) -> bool:
    shares = [each[1] for each in entries if isinstance(each, tuple | list) and len(each) == 2]
    are_shares = all(isinstance(share, int | float) and share > 0 for share in shares)
    return len(shares) == len(entries) and are_shares and sum(shares) <= 0.99


_RATE = Rule(f"{POSITIVE.text}, or auto", lambda x: x == "auto" if isinstance(x, str) else POSITIVE.holds(x))
_FROM_ZERO = Rule("a float32 number from 0 up", lambda value: 0 <= value < 1e38)
_FLOAT32 = Rule("a float32 number", lambda value: -math.inf < value < 1e38)
_NOT_NEGATIVE = Rule("a number from 0 up", lambda value: value >= 0)
_TEMPERATURE = Rule("from 0.01 to 100", lambda value: 0.01 <= value <= 100)
_BETA = Rule("a number from 0 to 1,000", lambda value: 0 <= value <= 1000)
_MIX = Rule("pairs of data and a share above 0, with the shares adding up to at most 0.99", _is_mix)
_output = functools.partial(option, heading="Output", sameness=CHANGEABLE)
_what_trains = functools.partial(option, heading="What trains")
# A resumed run compares the tensors that these choose.
_selection = functools.partial(_what_trains, sameness=CHANGEABLE)
_optimizer = functools.partial(option, heading="Optimizer")
_descent = functools.partial(_optimizer, not_for="lbfgs")
_teacher = functools.partial(option, heading="Learning from a teacher")
_lbfgs = functools.partial(_optimizer, only_for="lbfgs")


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(SteppingSettings, RunSettings, HeldOutSettings, RewardSettings):
    #: The held-out samples come from the other data alone.
    mix: Annotated[Sequence[tuple[DataSource, float]], _MIX, _parse_mix, FILE] = data_option(
        (),
        "--mix FILE:SHARE...",
        "Draw this share of the training tokens from FILE, repeating it if need be.",
    )

    replay: Annotated[float | None, PART, FIXED] = data_option(
        None,
        "--replay SHARE",
        "Spend this share of the training tokens on the model's own replies to general prompts, so that it "
        "keeps chatting. 0 makes a specialist.  [default: 0.1 for a chat model, unless the data is chat too]",
    )

    out_type: Annotated[str | None, one_of(FILE_TYPES)] = _output(
        None, "--out-type", "The type of the trained matrices in the output.  [default: --dtype]"
    )
    merged: File = _output(
        None,
        "--merged FILE",
        "Also write the model with the adapter merged in, as one file of the same type and size as "
        "the original.",
    )
    #: An adapter is then also merged, into OUTPUT-merged.gguf unless `merged` names a file.
    modelfile: File = _output(None, *MODELFILE)

    #: A model with the same vocabulary, or an adapter of the model itself.
    teacher: File = _teacher(
        None,
        "--teacher MODEL",
        "Learn this model's predictions on the data, in place of the data's tokens. With --objective facts, "
        "it writes the questions and answers.",
    )
    questions: File = _teacher(
        None,
        "--questions FILE.jsonl",
        "With --objective facts: keep the questions and answers here. A file that exists is used as it is.",
    )
    distill_temp: Annotated[float, _TEMPERATURE] = _teacher(
        1.0,
        "--distill-temp",
        "The temperature that both models' logits are divided by before they are compared.",
    )
    distill_weight: Annotated[float, SHARE] = _teacher(
        1.0, "--distill-weight", "The KL divergence's share of the loss. The rest is cross-entropy."
    )

    objective: Annotated[str | None, one_of(METHODS)] = _what_trains(
        None,
        "--objective",
        "The loss to minimize. sft is ordinary training on the data's tokens, and facts learns to answer "
        "questions about documents.  "
        "[default: dpo for pairs, distill with --teacher, grpo with --reward, else sft]",
    )
    beta: Annotated[float | None, _BETA] = _what_trains(
        None,
        "--beta",
        "How strongly the model is kept close to the original. For orpo, it is the weight of the "
        "preference loss. "
        "[default: 0.1; 0 for grpo]",
    )
    dtype: Annotated[str, one_of(TRAINED_TYPES)] = _what_trains(
        "f32", "--dtype", "The type of the matrices while they train.", not_for="lbfgs"
    )
    last_layers: Count = _selection(
        None,
        "--last-layers N",
        "Train only the last N layers, the final norm and, unless it is also the embedding, the "
        "output matrix.",
    )
    train: Sequence[str] = _selection((), "--train REGEX...", "Train only the tensors whose names match.")
    freeze: Sequence[str] = _selection((), "--freeze REGEX...", "Do not train the tensors whose names match.")
    #: Train only the tensors for whose names this is true.
    tensor_filter: Annotated[Callable[[str], bool] | None, FILE] = option(None)
    full: bool = _selection(
        False,
        "--full",
        "Convert a quantized model to floats and train all its weights, in place of a LoRA adapter.",
    )
    #: Any of these four trains an adapter.
    lora_rank: Annotated[int | None, count(most=4096)] = _what_trains(
        None, "--lora-rank", "Train a LoRA adapter of this rank.  [default: 16 for a quantized model]"
    )
    lora_alpha: Annotated[float | None, POSITIVE] = _what_trains(
        None, "--lora-alpha", "The adapter's scale is alpha / rank.  [default: twice the rank]"
    )
    lora_targets: Annotated[Sequence[str], _parse_patterns] = _selection(
        (),
        "--lora-targets LIST...",
        "Patterns for the layers to adapt, such as attn_q,attn_v.  [default: the blocks' linear layers]",
    )
    lora: File = _what_trains(None, "--lora FILE", "Continue training this existing adapter.")

    batch_samples: Count = steps_option(
        None,
        "--batch-samples N",
        "How many pairs, labelled rows or prompts each step trains on.  [default: 8; 4 for grpo]",
    )
    stride: Count = steps_option(
        None, "--stride", "How many tokens lie between the starts of a text's windows.  [default: a window]"
    )
    epochs: Annotated[int | None, count(most=10**9), CHANGEABLE] = steps_option(
        None,
        "-epochs --epochs",
        "How many passes to make over the training data.  "
        "[default: 2; up to 8 for few records; 100 for L-BFGS]",
    )
    steps: Annotated[int | None, count(), CHANGEABLE] = steps_option(
        None, "--steps", "Take this many optimizer steps. It overrides -epochs."
    )
    shuffle: bool = steps_option(
        True, "--shuffle/--no-shuffle", "Shuffle the windows, or keep the file's order.  [default: shuffle]"
    )
    seed: Annotated[int, SEED] = steps_option(
        0, "--seed -s", "The random seed for shuffling, for rounding and for a new adapter's values."
    )

    offload_optimizer: bool = machine_option(
        False,
        "--offload-optimizer",
        "Keep the optimizer's state in RAM and update on the CPU, to save GPU memory.",
    )

    watch_file: Annotated[DataSource | None, FILE] = judging_option(
        None,
        "--watch-file FILE...",
        "Also score this data before and after training, to show what the model forgets.",
    )
    general_check: bool = judging_option(
        True,
        "--general-check/--no-general-check",
        "Check that a chat model still answers general questions after training.  [default: on]",
    )
    keep_best: bool | None = judging_option(
        None,
        "--keep-best/--no-keep-best",
        "Write the weights whose held-out loss was lowest, or always those of the last step.  "
        "[default: the best, if the last is clearly worse]",
    )
    patience: Count = judging_option(
        None,
        "--patience N",
        "Stop when N held-out scores in a row have not improved, and write the best weights.",
    )
    report: File = judging_option(
        None, "--report FILE.html", "Write an HTML page with the verdict, the loss curves and sample replies."
    )
    suspects: File = judging_option(
        None,
        "--suspects FILE.jsonl",
        "Write the training rows whose replies look wrong, the likeliest first.",
    )
    report_prompts: Sequence[str] = judging_option(
        (),
        "--report-prompt TEXT...",
        "A prompt whose replies the report shows, before and after. It may repeat.  "
        "[default: from the held-out data]",
    )

    optimizer: Annotated[str, one_of(OPTIMIZERS)] = _optimizer(
        "adamw", "--optimizer -opt", "The update rule."
    )
    learning_rate: Annotated[float | Literal["auto"] | None, _RATE, _parse_rate] = _descent(
        None,
        "-lr --learning-rate RATE|auto",
        "The learning rate.  [default: auto, which is set by the model for LoRA; else 2e-5, or "
        "3e-4 for adafactor; lower for preferences and rewards]",
    )
    #: With a minimum rate and no LoRA, None is exponential, as in llama-finetune.
    schedule: Annotated[str | None, one_of(SCHEDULES)] = _descent(
        None,
        "--schedule",
        "How the learning rate falls during the run.  "
        "[default: linear; constant for a given -lr without LoRA]",
    )
    warmup: Annotated[float | None, _FROM_ZERO] = _descent(
        None,
        "--warmup",
        "Raise the learning rate from 0 over this many steps, or this share of them.  "
        "[default: 0.03 for LoRA; else 0.1, or 0 with a given -lr]",
    )
    #: These two are off unless they are positive.
    learning_rate_min: Annotated[float, _FLOAT32] = _descent(
        -1.0, "-lr-min --learning-rate-min", "The learning rate to decay to."
    )
    decay_epochs: Annotated[float, Rule("a finite number", math.isfinite)] = _optimizer(
        -1.0,
        "-decay-epochs --learning-rate-decay-epochs",
        "How many epochs the learning rate's decay takes.  [default: all]",
    )
    grad_clip: Annotated[float | None, _FROM_ZERO] = _descent(
        None,
        "--grad-clip",
        "Scale the gradient down to at most this norm; 0 turns that off.  "
        "[default: 0; 1 for LoRA, preferences and rewards]",
    )
    weight_decay: Annotated[float, SHARE] = _descent(
        0.0, "-wd --weight-decay", "Decoupled weight decay, on every tensor that trains."
    )
    momentum: Annotated[float, Rule("at least 0 and below 1", lambda x: 0 <= x < 1)] = _optimizer(
        0.0, "--momentum", "SGD's momentum.", only_for="sgd"
    )
    lbfgs_history: Annotated[int, count(most=100)] = _lbfgs(
        6, "--lbfgs-history", "How many past steps L-BFGS remembers."
    )
    line_search: Annotated[str, one_of(LINE_SEARCHES)] = _lbfgs(
        "wolfe", "--line-search", "The conditions that a step of L-BFGS must meet."
    )
    lbfgs_armijo: Annotated[float, SHARE] = _lbfgs(
        1e-4, "--lbfgs-armijo", "The constant of L-BFGS's sufficient-decrease condition."
    )
    lbfgs_wolfe: Annotated[float, SHARE] = _lbfgs(
        0.9, "--lbfgs-wolfe", "The constant of L-BFGS's curvature condition."
    )
    lbfgs_tolerance: Annotated[float, _NOT_NEGATIVE, CHANGEABLE] = _lbfgs(
        1e-5,
        "--lbfgs-tolerance",
        "L-BFGS stops when the gradient's norm, divided by the weights' norm, is below this.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate == "auto":
            object.__setattr__(self, "learning_rate", None)
        for setting in ("train", "freeze", "lora_targets"):
            for pattern in getattr(self, setting):
                compiled(setting, pattern)
        if problem := self.line_search_problem():
            raise problem
        self._refuse_conflicts()

    def line_search_problem(self) -> SettingError | None:
        if 0 < self.lbfgs_armijo < self.lbfgs_wolfe < 1:
            return None
        return SettingError("lbfgs_wolfe", "must lie below 1 and above Armijo's constant, which is above 0")

    @naming_settings()
    def _refuse_conflicts(self) -> None:
        """A setting that would have no effect is an error too."""
        for name, declared in options_of(type(self)).items():
            if not declared.applies_to(self.optimizer) and getattr(self, name) != getattr(type(self), name):
                why = ", which searches for each step on all the data, in float32"
                why = f": it is for {declared.only_for}" if declared.only_for else why
                raise SettingError(name, f"does not apply to {self.optimizer}{why}")
        if (self.replay or 0) + sum(share for _, share in self.mix) > 0.99:
            raise SettingError("replay", "must be at most 0.99, together with the shares of --mix")
        if self.teacher is None or self.objective == "facts":
            for name in filter(self.is_given, ("distill_temp", "distill_weight")):
                raise SettingError(name, "does not apply to facts" if self.teacher else "needs --teacher")
        self._refuse_what_the_objective_cannot_use()
        if self.report_prompts and self.report is None:
            raise SettingError("report_prompts", "needs --report")
        if self.full and self.asks_for_lora:
            raise SettingError("full", "trains the model itself, so it cannot go with a LoRA setting")
        if self.schedule == "constant" and self.learning_rate_min > 0:
            raise SettingError("schedule", "is constant, so it would never reach the minimum rate")
        if self.schedule == "exponential" and self.learning_rate_min <= 0:
            raise SettingError("schedule", "is exponential, which needs a minimum rate to fall to")

    def is_given(self, name: str) -> bool:
        value = getattr(self, name)
        default = getattr(type(self), name)
        return bool(len(value)) if default == () else bool(value != default)

    def _refuse_what_the_objective_cannot_use(self) -> None:
        objective = self.chosen_objective
        for name, flag, own in (("teacher", "--teacher", "distill"), ("reward", "--reward", "grpo")):
            if (objective == own) != self.is_given(name) and (objective, name) != ("facts", "teacher"):
                need = f"needs {flag}" if objective == own else f"has no use for {flag}"
                raise SettingError("objective", f"is {objective}, which {need}")
        if objective != "facts" and self.is_given("questions"):
            raise SettingError("questions", "needs --objective facts")
        if objective != "grpo" and self.is_given("generations"):
            raise SettingError("generations", "needs --reward")

    @property
    def peak_rate(self) -> float | None:
        """The learning rate after the warm-up, once the defaults are filled in. L-BFGS has no use for one."""
        return cast(float | None, self.learning_rate)

    @property
    def chosen_objective(self) -> str:
        return self.objective or ("distill" if self.teacher is not None else "grpo" if self.reward else "sft")

    @property
    def has_default_objective(self) -> bool:
        return self.objective is None and self.chosen_objective == "sft"

    @property
    def method(self) -> Any:
        """The class of the objective's method. Importing it takes NumPy."""
        return pkgutil.resolve_name(METHODS[self.chosen_objective])

    @property
    def asks_for(self) -> str | None:
        return cast(str | None, self.method.asks_for)

    @property
    def record_kind(self) -> str | None:
        """The data must be plain if nothing has chosen a method, not even its own first record."""
        return "plain" if self.has_default_objective else cast(str | None, self.method.record_kind)

    @property
    def marks_columns(self) -> bool:
        return self.objective == "facts"

    @property
    def products_on_tensor_cores(self) -> tuple[str, str]:
        if self.matmul:
            return super().products_on_tensor_cores
        return ("bf16", "bf16x3") if self.rounds_training_steps else ("f32", "f32")

    @property
    def rounds_training_steps(self) -> bool:
        """Whether --matmul auto may round. A line search compares losses that differ by less than that."""
        return self.matmul is None and self.optimizer != "lbfgs"

    @property
    def asks_for_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_alpha or self.lora_targets) or self.lora is not None
