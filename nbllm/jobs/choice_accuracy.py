"""Scores models on choice tasks."""

from nbllm import cluster, file_guards
from nbllm.datasets.pack.preparation import note_long_context, sample_limit
from nbllm.evaluation.choice_result import ChoiceResult, result_of
from nbllm.evaluation.choices import TaskSet
from nbllm.inference.opening import Model, open_models, require_same_work
from nbllm.models.weights import note_widened_types
from nbllm.progress import OnProgress
from nbllm.settings import ChoiceSettings, DataSource


@file_guards.job()
def choice_accuracy(
    model: Model,
    tasks: DataSource,
    settings: ChoiceSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> ChoiceResult:
    """How often the model finds the right ending or answer the likeliest."""
    with cluster.together("choices", settings := settings or ChoiceSettings()):
        task_set = TaskSet(tasks, settings)
        models = open_models(model, settings)
        file = models[0].file
        windows = task_set.windows(models[0].tokenizer, sample_limit(file, settings))
        note_long_context(file, context := int(windows.table["inputs"].max()))
        require_same_work(models, windows)
        for each in models:
            note_widened_types(each.file)
        scorers = [each.scorer(windows, context) for each in models]
        scores = [(each.name, scorer.run(on_progress)) for each, scorer in zip(models, scorers, strict=True)]
        return result_of(scores, task_set.usable, last_wins=settings.kind == "winogrande")
