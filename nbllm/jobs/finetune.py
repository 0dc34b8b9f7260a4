"""Trains a model or an adapter, and says whether that helped."""

import logging
import os
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from nbllm import cluster, custody
from nbllm.datasets.chat.samples import begins_with_pair
from nbllm.datasets.chat.template import given_format
from nbllm.datasets.read.sources import listed
from nbllm.errors import Cancel, NbllmError, SettingError, WriteError
from nbllm.evaluation.teacher import Teacher, open_teacher
from nbllm.formats.output import claim_outputs, refuse_ollamas_folder, side_output
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.models.loading import open_model
from nbllm.models.weights import note_widened_types
from nbllm.planning.budget import Plan
from nbllm.progress import OnProgress
from nbllm.settings import DataSource, FinetuneSettings, PathLike
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.finetune_result import FinetuneResult, result_of
from nbllm.summary.forgetting import check_forgetting
from nbllm.summary.merged_model import MergedModel
from nbllm.summary.one_file import check_one_file_fits, one_file_bytes, write_one_file
from nbllm.summary.reports.command_line import command_line
from nbllm.summary.rewards import HeldOutRewards
from nbllm.summary.right_answers import check_replies
from nbllm.summary.samples import SamplePrompt, sample_prompts, samples
from nbllm.summary.verdict import Judgement, held_out_feedback, judge
from nbllm.training.checkpoints.identity import require_same_run
from nbllm.training.checkpoints.rereading import as_when_saved, with_earlier_defaults, with_stored_rates
from nbllm.training.history import History
from nbllm.training.inputs import Inputs, open_files, read_inputs
from nbllm.training.logs import check_tensorboard
from nbllm.training.optimizers.base import Optimizer, optimizer_class
from nbllm.training.optimizers.schedule import Schedule
from nbllm.training.outputs import Outputs, choose_outputs, publish, with_chat_format
from nbllm.training.plan import plan_training
from nbllm.training.prompting import chat_format_for
from nbllm.training.run import let_go, train
from nbllm.training.selection import announce, choose_weights, uses_lora
from nbllm.training.step import Step

log = logging.getLogger(__name__)


@custody.job()
def finetune(
    model: PathLike,
    text: DataSource,
    output: PathLike | None = None,
    settings: FinetuneSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> FinetuneResult:
    """Trains `model` on `text`, and writes a GGUF with the same metadata, or an adapter, to `output`.

    If `on_progress` raises `Cancel` once training has begun, the run writes a checkpoint and returns.
    """
    with cluster.together("finetune", settings := settings or FinetuneSettings()) as ranks:
        started = time.monotonic()
        inputs, outputs, optimizer = open_run(model, text, output, settings, on_progress)
        plan = plan_training(inputs, optimizer, settings)
        ranks.on_first(lambda: check_one_file_fits(one_file_bytes(inputs, outputs, plan), inputs.settings))
        prompts = [] if settings.report is None else sample_prompts(inputs)  # a bad one should fail now

        history = History(inputs.settings, inputs.resumed)
        status = train(inputs, outputs, plan, history, started, on_progress)
        command = command_line("finetune", model, inputs.sources, settings, output) if settings.report else ""
        try:
            return ranks.on_first(
                lambda: _summarize(inputs, outputs, plan, history, status, prompts, command, on_progress)
            )
        finally:
            let_go(inputs, outputs, status)


def open_run(
    model: PathLike,
    text: DataSource,
    output: PathLike | None,
    given: FinetuneSettings,
    on_progress: OnProgress | None,
) -> tuple[Inputs, Outputs, Optimizer]:
    """The cheapest checks come first, so that a slip in a path is found before a download."""
    ranks = cluster.current()
    if ranks.size > 1 and optimizer_class(given).sharding == "none":
        raise SettingError("optimizer", f"is {given.optimizer}, which runs in one process. Leave out mpiexec")
    sources = text, given.val_file, given.watch_file, *(source for source, _ in given.mix)
    data = [each for source in sources for each in listed(source)]
    named = [model, *data, given.teacher, given.lora, given.chat_template, given.check_file]
    named += given.reward_files
    ranks.on_first(lambda: claim_outputs([output], named))
    others = [given.log, given.report, given.modelfile, given.merged]
    ranks.on_first(lambda: claim_outputs(others, [*named, output], data))
    ranks.on_first(lambda: check_tensorboard(given, model))
    if given.checkpoint_dir:
        refuse_ollamas_folder(Path(given.checkpoint_dir), [model])
    chat = given_format(given)

    with ExitStack() as stack:
        files = open_files(text, given, stack)
        file = open_model(model, given)
        if given.record_kind == "plain" and begins_with_pair(files[0][0], given):
            given = replace(given, objective="dpo")
        settings = given.with_defaults(uses_lora(file, given), Hyperparameters(file).width)
        paths = [*named, *file.paths, *(each.path for group in files for each in group)]
        teacher = None
        if settings.teacher is not None:
            teaching = settings.distill_temp, settings.distill_weight
            teacher = Teacher(open_teacher(settings.teacher, file, settings), *teaching)
            paths += teacher.model.paths
        weights = choose_weights(file, settings)
        outputs = choose_outputs(file, output, settings, paths)
        resumed = ranks.on_first(lambda: outputs.checkpoints.open(settings.resume))
        weights = as_when_saved(weights, resumed)
        settings = with_earlier_defaults(settings, resumed)
        settings = with_stored_rates(settings, given, resumed)
        announce(file, given, weights.tuning)
        note_widened_types(file, weights.tuning.dtype)
        chat = chat_format_for(weights, chat, files[0], settings, resumed)
        inputs = read_inputs(weights, text, files, chat, settings, resumed, on_progress, teacher)
        inputs = replace(inputs, model_source=os.fspath(model))
        outputs = with_chat_format(outputs, inputs, paths)

    ranks.require_same(lambda: inputs.identity["contents"] | inputs.identity["settings"])
    if resumed:
        require_same_run(inputs.resumed, inputs.identity, inputs.data.steps, outputs.checkpoints.folder)
    elif settings.resume:
        log.info("There is no checkpoint in %s, so the run starts afresh.", outputs.checkpoints.folder)
    schedule = Schedule(settings, inputs.data.steps_per_epoch)
    return inputs, outputs, optimizer_class(settings)(weights.trained, settings, schedule)


def _summarize(
    inputs: Inputs,
    outputs: Outputs,
    plan: Plan[Step],
    history: History,
    status: str,
    prompts: list[SamplePrompt],
    command: str,
    on_progress: OnProgress | None,
) -> FinetuneResult:
    """Whatever goes wrong now, the user must learn that the training is not lost."""
    if status == "cancelled":
        return result_of(inputs, outputs, plan, history, status, Judgement(), None)
    one_file = None
    try:
        models = BeforeAndAfter(inputs, history, outputs.staged(outputs.result), plan.work.body.rows)
        feedback = held_out_feedback(inputs, models, history, on_progress)
        one_file = write_one_file(inputs, outputs, models, feedback, on_progress)
        if one_file and not (inputs.settings.asks_for_checkpoints or inputs.is_cut_short):
            with suppress(WriteError):  # one that stays only takes space
                outputs.checkpoints.discard()
        if outputs.merged:
            models = models.with_merged(outputs.staged(outputs.merged))
            if feedback:
                feedback.judge_instead(models)
        checked = check_replies(inputs, models, on_progress)
        forgetting = check_forgetting(inputs, models, history, on_progress)
        answers = checked.answers if checked else None
        rate = plan.work.optimizer.schedule.peak
        judgement = judge(inputs, models, history, feedback, answers, forgetting, rate, on_progress)
        report = inputs.settings.report
        written = samples(inputs, models, prompts) if report else []
        groups = feedback.sampled_groups() if report and isinstance(feedback, HeldOutRewards) else []
    except Cancel:
        judgement = Judgement(findings=(_stopped(outputs, one_file),))
        return result_of(
            inputs, publish(outputs, inputs.model, {}), plan, history, status, judgement, one_file
        )
    except BaseException as error:
        with suppress(NbllmError):
            publish(outputs, inputs.model, {})
        if isinstance(error, NbllmError):
            raise error.followed_by(_what_is_kept(outputs, one_file)) from None
        error.add_note(_what_is_kept(outputs, one_file))
        raise
    del models, feedback  # Windows renames no file that is still mapped
    placed = publish(outputs, inputs.model, _are_good(outputs, judgement, one_file))
    if one_file:
        one_file = one_file.moved_to(placed.merged or placed.result)
    result = result_of(inputs, placed, plan, history, status, judgement, one_file)
    if report:
        from nbllm.summary.reports.run import write_run_report  # Matplotlib takes a second to import

        with side_output():
            write_run_report(Path(report), inputs, plan, history, result, written, groups, checked, command)
    return result


def _are_good(outputs: Outputs, judgement: Judgement, one_file: MergedModel | None) -> dict[Path, bool]:
    """An adapter is not to blame for what its merged file loses."""
    is_no_worse = judgement.verdict != "worse"
    loses_tuning = one_file is not None and one_file.loses_tuning
    if outputs.merged:
        return {outputs.result: is_no_worse or loses_tuning, outputs.merged: is_no_worse and not loses_tuning}
    return {outputs.result: is_no_worse and not loses_tuning}


def _what_is_kept(outputs: Outputs, one_file: MergedModel | None) -> str:
    unrounded = None if one_file else outputs.unrounded
    kept = f"The run itself is done, and its result is in {unrounded or outputs.staged(outputs.result)}."
    if outputs.is_quantized_next and not one_file and outputs.checkpoints.latest.exists():
        return f"{kept} To quantize it without training again, run the same command with --resume."
    return kept


def _stopped(outputs: Outputs, one_file: MergedModel | None) -> str:
    if outputs.is_quantized_next and not one_file:
        return f"Stopped before the verdict. {_what_is_kept(outputs, one_file)}"
    return "Stopped before the verdict."
