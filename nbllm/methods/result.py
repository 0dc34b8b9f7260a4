"""What `finetune` reports, with the figures of every method."""

from collections.abc import Sequence
from dataclasses import dataclass

from nbllm import host
from nbllm.evaluation.intervals import Change, DivergenceChange, Verdict
from nbllm.evaluation.right_answers import RightAnswers
from nbllm.methods.facts import LearntFacts
from nbllm.methods.preferences import Preferences
from nbllm.methods.rewards import Reward
from nbllm.planning.budget import Plan
from nbllm.planning.timing import OpProfile, profile_of
from nbllm.quantizing.kept import KeptAnswers
from nbllm.quantizing.merging import MergedModel
from nbllm.quantizing.writing import describe_size
from nbllm.training.history import History
from nbllm.training.judging import Judgement
from nbllm.training.method import Conclusion
from nbllm.training.one_file import one_file_bytes
from nbllm.training.outputs import Outputs, llama_server_command
from nbllm.training.setup import Training
from nbllm.training.step import Step
from nbllm.training.summary import Summary, summarize


@dataclass(frozen=True, kw_only=True)
class FinetuneResult:
    #: completed, early_stopped or cancelled. For L-BFGS also converged, iteration_limit or search_failed.
    status: str
    #: None if the run was cancelled.
    output: str | None
    #: The output is a LoRA adapter, not a whole model.
    is_adapter: bool
    #: The model with that adapter folded in, if --merged or --modelfile asked for it.
    merged: str | None
    #: The folder to resume from, if a checkpoint remains.
    checkpoint: str | None
    #: These counts include what was done before a resumption.
    steps: int
    #: The targets that counted in a loss, over all epochs.
    tokens_trained: int
    trainable_parameters: int
    #: Of the given model, and of the file as it was written. None if nothing was held out.
    val_loss_before: float | None
    val_loss_after: float | None
    #: The step whose held-out loss was lowest. Its weights are written if the last step is clearly worse.
    best_step: int | None
    #: That of `held_out`, or else of what was trained for. "unclear" if there is none.
    verdict: Verdict
    held_out: Change | None
    watched: Change | None
    #: After the best step, the held-out loss rose while the training loss fell.
    overfitted: bool
    #: None if the run was stopped before its verdict.
    summary: Summary | None
    #: All of that in sentences: the summary's four lines, and then the details.
    findings: tuple[str, ...]
    #: Tokens read, targets or not, over the time in training steps.
    tokens_per_s: float
    #: The wall time of "prepare", "train", "merge" and "check" since the run began or resumed.
    seconds_by_phase: dict[str, float]
    planned_memory_mib: float
    peak_memory_mib: float
    #: Of the steps and the held-out passes since the run began or resumed.
    profile: list[OpProfile] | None
    #: What the products of the training steps were rounded to: f32, bf16 or int8. A card's, if one was used.
    matmul: str = "f32"
    #: After the warm-up. None for L-BFGS.
    learning_rate: float | None = None
    objective: str = "sft"
    #: On the held-out data. None without a teacher.
    teacher: DivergenceChange | None = None
    #: On the held-out data, for DPO, ORPO and KTO, and for GRPO. `held_out` is then of the chosen replies.
    preferences: Preferences | None = None
    reward: Reward | None = None
    #: For --objective facts, if questions were held out.
    facts: LearntFacts | None = None
    #: Of the held-out replies. None if there are none.
    answers: RightAnswers | None = None
    #: Of a chat model's own replies to general prompts, and whether that change is large enough to matter.
    general: Change | None = None
    forgot: bool = False
    #: It was still improving when it ended.
    undertrained: bool = False
    #: Of the merged file, or of a result with a quantized `out_type`: as in `merge`'s result.
    merged_gain_kept: float | None = None
    merged_answers: KeptAnswers | None = None
    merged_rounding: str | None = None
    #: The verdict is "worse", or the quantized file loses most of the tuning. It then replaces no other file.
    failed: bool = False
    #: The Modelfile that was written.
    modelfile: str | None = None
    #: For an adapter that was trained with another system prompt, template or variables than its base has.
    server_command: str | None = None


def result_of(
    training: Training,
    outputs: Outputs,
    plan: Plan[Step],
    history: History,
    status: str,
    judgement: Judgement | None,
    one_file: MergedModel | None,
    notes: Sequence[str] = (),
) -> FinetuneResult:
    summary = None
    findings = tuple(notes)
    if judgement:
        summary, more_advice = summarize(training, outputs, judgement, one_file)
        findings = (*summary.lines(), *more_advice, *judgement.details)
    judgement = judgement or Judgement(Conclusion(""))
    conclusion = judgement.conclusion
    change = conclusion.held_out
    forgetting = judgement.forgetting
    is_finished = one_file is not None or outputs.unrounded is None
    served = None
    if outputs.template and status != "cancelled":
        served = llama_server_command(training.model, None, str(outputs.result), outputs)
    if one_file:
        size = describe_size(one_file.size_bytes, one_file.tensor_types)
        findings = (*findings, *one_file.findings, f"{one_file.output} takes {size}.")
    return FinetuneResult(
        **conclusion.fields,
        verdict=conclusion.verdict,
        held_out=change,
        watched=judgement.watched,
        answers=judgement.replies.answers if judgement.replies else None,
        general=forgetting.change if forgetting else None,
        forgot=bool(forgetting and forgetting.has_forgotten),
        overfitted=judgement.overfitted,
        summary=summary,
        findings=findings,
        merged_gain_kept=one_file.gain_kept if one_file else None,
        merged_answers=one_file.answers if one_file else None,
        server_command=served,
        failed=conclusion.verdict == "worse" or bool(one_file and one_file.loses_tuning),
        modelfile=str(outputs.modelfile) if outputs.modelfile and status != "cancelled" else None,
        status=status,
        output=None if status == "cancelled" else str(outputs.result if is_finished else outputs.unrounded),
        is_adapter=bool(training.weights.tuning.adapters),
        merged=str(outputs.merged) if outputs.merged and one_file else None,
        checkpoint=str(outputs.checkpoints.folder) if outputs.checkpoints.latest.exists() else None,
        steps=history.steps,
        tokens_trained=history.tokens,
        trainable_parameters=training.weights.trainable_parameters,
        val_loss_before=change.loss_before if change else history.by_score("val_loss").get(0),
        val_loss_after=change.loss if change else None,
        best_step=history.held_out.best_step,
        seconds_by_phase=history.stopwatch.read(),
        merged_rounding=one_file.rounding if one_file else None,
        tokens_per_s=history.tokens_per_s,
        planned_memory_mib=max(plan.planned_bytes, one_file_bytes(training, outputs, plan)) / 2**20,
        peak_memory_mib=host.peak_memory() / 2**20,
        profile=profile_of(history.timings, training.data.training),
        matmul=plan.placed.main_backend.precision.training,
        learning_rate=training.settings.peak_rate,
        objective=training.settings.chosen_objective,
    )
