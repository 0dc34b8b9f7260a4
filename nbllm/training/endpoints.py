"""The model before a run and after it, as their files have them, for the verdict and the report's samples."""

from dataclasses import replace

from nbllm.dtypes import DType
from nbllm.evaluation.candidates import Candidate
from nbllm.models.loading import find_file, open_adapters
from nbllm.models.weights import Tuning
from nbllm.training.job import Job


class Endpoints:
    def __init__(self, job: Job) -> None:
        base, settings = job.file, job.settings
        self.before = Candidate(base.name, base, Tuning(open_adapters(base, settings.lora or ())))
        if job.tuning.adapters:
            self.after = Candidate(str(job.output), base, Tuning(open_adapters(base, job.output)))
        else:
            self.after = Candidate(str(job.output), find_file(job.output), Tuning())
        # They need less than the training did. Its limit would count the pages that it left mapped once more.
        self.settings = replace(settings, max_memory=None, micro_batch_size=job.step.network.rows)


def rounds_at_start(job: Job) -> bool:
    """The weights that training begins with are not quite the model's. A new adapter adds zero either way."""
    sources = job.file.tensors | (job.tuning.adapters[0].file.tensors if job.settings.lora else {})
    held = (
        (weight.dtype, sources[name].dtype) for name, weight in job.step.weights.items() if name in sources
    )
    return any(ours not in (DType.F32, theirs) for ours, theirs in held)


def rounds_at_end(job: Job) -> bool:
    """The weights in the result are not quite those that training ends with."""
    return job.settings.out_type not in (None, "f32", job.settings.dtype)


def closing_passes(job: Job) -> int:
    """How often the held-out data is scored after the last step."""
    return 1 + rounds_at_start(job) + rounds_at_end(job)
