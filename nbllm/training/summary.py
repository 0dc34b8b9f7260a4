"""The four answers that end a run: is it better, did it forget, what do I run, and what should I try next?"""

from dataclasses import dataclass
from typing import Literal

from nbllm.evaluation.intervals import Verdict
from nbllm.formats.ollama.dialect import is_from_ollama
from nbllm.printing import shell_words
from nbllm.quantizing.merging import MergedModel
from nbllm.training.judging import Judgement
from nbllm.training.one_file import way_to_keep_tuning
from nbllm.training.outputs import Outputs, llama_server_command
from nbllm.training.setup import Training


@dataclass(frozen=True, kw_only=True)
class Summary:
    verdict: Verdict
    verdict_reason: str
    forgot: Literal["yes", "no", "not checked"]
    forgot_reason: str
    #: The model or adapter to use. After a run that did harm, it is the base.
    file: str
    command: str
    advice: str

    def lines(self) -> list[str]:
        return [
            f"Verdict: {self.verdict}. {self.verdict_reason}",
            f"Forgot:  {self.forgot}. {self.forgot_reason}",
            f"Run:     {self.command}",
            f"Next:    {self.advice}",
        ]


def _command(training: Training, model: str | None, adapter: str | None, outputs: Outputs) -> str:
    """Runs `model`, or else the base. nbllm runs what llama.cpp may not load."""
    base = training.model
    if not is_from_ollama(base) and (command := llama_server_command(base, model, adapter, outputs)):
        return command
    words = ["nbllm", "generate", "-m", model or training.model_source]
    words += ["--lora", adapter] if adapter else []
    return shell_words([*words, *(["-cnv"] if training.has_replies else ["-p", "TEXT"])])


def _file_to_run(
    training: Training, outputs: Outputs, verdict: Verdict, loses_tuning: bool
) -> tuple[str, str]:
    """Gives the file and its command."""
    is_adapter = bool(training.weights.tuning.adapters)
    result = str(outputs.result)
    if is_adapter and loses_tuning:
        return result, _command(training, None, result, outputs)
    if verdict == "worse" or loses_tuning:
        earlier = training.given.lora and str(training.given.lora)
        return earlier or training.model_source, _command(training, None, earlier or None, outputs)
    if is_adapter and not outputs.merged:
        return result, _command(training, None, result, outputs)
    whole = str(outputs.merged or result)
    if outputs.modelfile:
        return whole, shell_words(["ollama", "create", "NAME", "-f", str(outputs.modelfile)])
    return whole, _command(training, whole, None, outputs)


def _last_resort(training: Training, outputs: Outputs, judgement: Judgement) -> str:
    """Gives the advice for a run with which nothing is wrong."""
    if training.model.serving and not outputs.modelfile:
        return "For Ollama, make one file with `nbllm merge --modelfile`, or train with --modelfile."
    if training.weights.tuning.adapters and not outputs.merged:
        return "For one file, fold the adapter in with `nbllm merge -f DATA`, or train with --merged FILE."
    if judgement.replies and judgement.replies.answers.wrong:
        return "Read the wrong answers below, and add examples like them to the data."
    return "Try it on prompts of your own. More data is the surest way to gain more."


def summarize(
    training: Training, outputs: Outputs, judgement: Judgement, one_file: MergedModel | None
) -> tuple[Summary, list[str]]:
    """Gives the summary, and the advice that has no room in it."""
    conclusion = judgement.conclusion
    loses_tuning = bool(one_file and one_file.loses_tuning)
    advice = list(judgement.advice)
    if one_file and loses_tuning:
        advice.insert(
            0, f"{one_file.output} loses most of the tuning. {way_to_keep_tuning(training, outputs)}"
        )
    file, command = _file_to_run(training, outputs, conclusion.verdict, loses_tuning)
    summary = Summary(
        verdict=conclusion.verdict,
        verdict_reason=conclusion.headline,
        forgot="yes" if judgement.has_forgotten else "no" if judgement.about_forgetting else "not checked",
        forgot_reason=" ".join(judgement.about_forgetting)
        or "--watch-file FILE scores data that it should keep.",
        file=file,
        command=command,
        advice=advice[0] if advice else _last_resort(training, outputs, judgement),
    )
    return summary, advice[1:]
