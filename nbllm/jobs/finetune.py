"""Trains a model or an adapter, and says whether that helped."""

import functools
import logging
import os
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from nbllm import cluster, file_guards
from nbllm.datasets.chat.template import given_format
from nbllm.datasets.read.sources import listed
from nbllm.errors import Cancel, NbllmError, SettingError, WriteError
from nbllm.evaluation.samples import SamplePrompt, sample_prompts, write_samples
from nbllm.formats.output import claim_outputs, refuse_ollamas_folder, side_output
from nbllm.methods.result import FinetuneResult, result_of
from nbllm.models.loading import open_model
from nbllm.models.selection import announce
from nbllm.models.weights import note_widened_types
from nbllm.planning.budget import Plan
from nbllm.progress import OnProgress, Stopwatch
from nbllm.quantizing.merging import MergedModel
from nbllm.reports.command_line import command_line
from nbllm.settings import DataSource, FinetuneSettings, PathLike
from nbllm.training.checkpoints.identity import require_same_run, with_data_as_read_now
from nbllm.training.history import History
from nbllm.training.judging import Judgement, Models, ask_the_base, judge
from nbllm.training.logs import check_tensorboard
from nbllm.training.loop import train
from nbllm.training.material import Material, open_files, read_material, sources_of, with_end_ids
from nbllm.training.one_file import check_one_file_fits, one_file_bytes, write_one_file
from nbllm.training.optimizers.base import optimizer_class
from nbllm.training.outputs import Outputs, choose_outputs, publish, with_chat_format
from nbllm.training.plan import plan_training
from nbllm.training.resolving import as_it_began, resolve, with_method
from nbllm.training.run import Conventions
from nbllm.training.setup import Training, weights_for
from nbllm.training.step import Step
from nbllm.training.suspects import write_suspects

log = logging.getLogger(__name__)


@file_guards.job()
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
        stopwatch = Stopwatch()
        training, outputs = open_run(model, text, output, settings, on_progress)
        plan = plan_training(training)
        ranks.on_first(
            lambda: check_one_file_fits(one_file_bytes(training, outputs, plan), training.settings)
        )
        training.base.packed = plan.packed
        prompts = [] if settings.report is None else _sample_prompts(training)  # a bad one should fail now

        history = History(training.settings, training.method.judged_figure, training.saved, stopwatch)
        status = train(training, outputs, plan, history, started, on_progress)
        command = (
            command_line("finetune", model, training.sources, settings, output) if settings.report else ""
        )
        try:
            return ranks.on_first(
                lambda: _summarize(training, outputs, plan, history, status, prompts, command, on_progress)
            )
        finally:
            training.base.release_packed()
            if status != "cancelled":
                training.method.finish(outputs.checkpoints)
            outputs.checkpoints.release()


def open_run(
    model: PathLike,
    text: DataSource,
    output: PathLike | None,
    given: FinetuneSettings,
    on_progress: OnProgress | None,
) -> tuple[Training, Outputs]:
    """The cheapest checks come first, so that a slip in a path is found before a download."""
    ranks = cluster.current()
    if ranks.size > 1 and optimizer_class(given).sharding == "none":
        raise SettingError("optimizer", f"is {given.optimizer}, which runs in one process. Leave out mpiexec")
    sources = text, given.val_file, given.watch_file, *(source for source, _ in given.mix)
    data = [each for source in sources for each in listed(source)]
    named = [model, *data, given.teacher, given.lora, given.chat_template, given.check_file]
    named += given.reward_files
    # A file of questions is read if it exists, and otherwise written.
    has_questions = given.questions is not None and ranks.on_first(Path(given.questions).exists)
    named += [given.questions] * has_questions
    ranks.on_first(lambda: claim_outputs([output], named))
    others = [given.log, given.report, given.modelfile, given.merged, given.suspects]
    others += [given.questions] * (not has_questions)
    ranks.on_first(lambda: claim_outputs(others, [*named, output], data))
    ranks.on_first(lambda: check_tensorboard(given, model))
    if given.checkpoint_dir:
        refuse_ollamas_folder(Path(given.checkpoint_dir), [model])
    chat = given_format(given)

    with ExitStack() as stack:
        files = open_files(text, given, stack)
        given = with_method(given, files[0][0])
        file = open_model(model, given)
        paths = [*named, *file.paths, *(each.path for group in files for each in group)]
        outputs = choose_outputs(file, output, given, paths)
        saved = ranks.on_first(lambda: outputs.checkpoints.open(given.resume))
        conventions = saved.run.conventions if saved else Conventions(ranks.agreed(date.today()))
        settings = as_it_began(given, file, saved)
        weights = weights_for(file, settings, conventions)
        announce(file, given, weights.tuning)
        note_widened_types(file, weights.tuning.dtype)
        written_data = functools.partial(
            settings.method.written_data,
            settings=settings,
            store=outputs.checkpoints,
            stack=stack,
            on_progress=on_progress,
        )
        material = read_material(weights, files, chat, settings, conventions, written_data, on_progress)
        _note_choice_for_documents(material, given)
        run = resolve(settings, material, conventions, saved)
        material.base.cpu_default = run.choices.cpu_precision
        method = run.settings.method(material, run, saved)
        if saved:
            saved = with_data_as_read_now(saved, method.data, material.corpora)
        has_replies = material.corpora.training.tally.has_replies
        training = Training(
            material.base,
            method,
            with_end_ids(material),
            has_replies,
            saved,
            given,
            os.fspath(model),
            listed(text),
            sources_of(files[0], material.corpora.training),
            sources_of(files[1], material.corpora.held_out),
        )
        if method.paths:
            ranks.on_first(
                lambda: claim_outputs(
                    [
                        outputs.result,
                        outputs.merged,
                        given.log,
                        given.report,
                        given.modelfile,
                        given.suspects,
                    ],
                    method.paths,
                )
            )
        outputs = with_chat_format(outputs, training, paths + method.paths)

    ranks.require_same(lambda: {**training.identity.contents, **training.identity.settings})
    if saved:
        require_same_run(
            saved, training.identity, run.settings, method.data.steps, outputs.checkpoints.folder
        )
    elif given.resume:
        log.info("There is no checkpoint in %s, so the run starts afresh.", outputs.checkpoints.folder)
    return training, outputs


def _note_choice_for_documents(material: Material, given: FinetuneSettings) -> None:
    is_documents = not material.corpora.training.tally.has_replies
    if given.has_default_objective and material.reader.template.exists and is_documents:
        log.info(
            "The data is documents, so this run learns their style and vocabulary. To learn to answer "
            "questions about them, give --objective facts."
        )


def _sample_prompts(training: Training) -> list[SamplePrompt]:
    windows = training.data.held_out or training.data.training
    served = training.chat.applied_to(training.model)
    return sample_prompts(training.method.examples, windows, served, training.tokenizer, training.settings)


def _summarize(
    training: Training,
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
        return result_of(training, outputs, plan, history, status, None, None)
    one_file = None
    try:
        models = Models(training, outputs, history, on_progress)
        history.stopwatch.switch_to("check")
        general = ask_the_base(training, models, history, on_progress)  # while its weights are still packed
        if outputs.is_quantized_next:
            training.base.release_packed()
        with history.stopwatch.during("merge"):
            one_file = write_one_file(training, outputs, plan, models, on_progress)
        if one_file and not (training.settings.asks_for_checkpoints or training.is_cut_short):
            with suppress(WriteError):  # one that stays only takes space
                outputs.checkpoints.discard()
        judgement = judge(training, models, history, general, on_progress)
        if report := training.settings.report:
            log.info("Writing samples for %s.", report)
            samples = write_samples([models.before, models.after], prompts)
            rollouts = training.method.rollouts(models.before, models.after, history.steps)
    except Cancel:
        notes = [_stopped(outputs, one_file)]
        return result_of(
            training, publish(outputs, training.model, {}), plan, history, status, None, one_file, notes
        )
    except BaseException as error:
        with suppress(NbllmError):
            publish(outputs, training.model, {})
        if isinstance(error, NbllmError):
            raise error.followed_by(_what_is_kept(outputs, one_file)) from None
        error.add_note(_what_is_kept(outputs, one_file))
        raise
    placed = publish(outputs, training.model, _are_good(outputs, judgement, one_file))
    if one_file:
        one_file = one_file.moved_to(placed.merged or placed.result)
    result = result_of(training, placed, plan, history, status, judgement, one_file)
    if training.settings.suspects is not None:
        with side_output():
            write_suspects(Path(training.settings.suspects), judgement.suspects)
    if report:
        from nbllm.reports.run import write_run_report  # Matplotlib takes a second to import

        with side_output():
            write_run_report(
                Path(report), training, plan, history, result, samples, rollouts, judgement, command
            )
    return replace(result, seconds_by_phase=history.stopwatch.read())


def _are_good(outputs: Outputs, judgement: Judgement, one_file: MergedModel | None) -> dict[Path, bool]:
    """An adapter is not to blame for what its merged file loses."""
    is_no_worse = judgement.conclusion.verdict != "worse"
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
