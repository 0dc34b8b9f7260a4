"""Scores models on choice tasks."""

from nbllm import cluster, custody
from nbllm.datasets.pack.preparation import note_long_context, sample_limit
from nbllm.evaluation.candidates import open_candidates, require_same_work
from nbllm.evaluation.choices import TaskSet
from nbllm.evaluation.scoring import Scorer
from nbllm.models.weights import note_widened_types
from nbllm.progress import OnProgress
from nbllm.settings import ChoiceSettings, DataSource, PathLike
from nbllm.summary.choice_result import ChoiceResult, result_of
from nbllm.text.tokenizer import Tokenizer


@custody.job()
def choice_accuracy(
    model: PathLike,
    tasks: DataSource,
    settings: ChoiceSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> ChoiceResult:
    """How often the model finds the right ending or answer the likeliest."""
    with cluster.together("choices", settings := settings or ChoiceSettings()):
        task_set = TaskSet(tasks, settings)
        candidates = open_candidates(model, settings)
        file = candidates[0].file
        windows = task_set.windows(Tokenizer(file), sample_limit(file, settings))
        note_long_context(file, context := int(windows.table["inputs"].max()))
        require_same_work(candidates, windows)
        for each in candidates:
            note_widened_types(each.file)
        scorers = [Scorer(each, windows, context, settings) for each in candidates]
        scores = [(scorer.candidate.name, scorer.run(on_progress)) for scorer in scorers]
        return result_of(scores, task_set.usable, last_wins=settings.kind == "winogrande")
