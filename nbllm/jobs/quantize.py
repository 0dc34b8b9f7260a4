"""Quantizes a model with data or an importance matrix, and measures what that costs."""

import time
from pathlib import Path

from nbllm import custody
from nbllm.datasets.read.sources import listed, opened_with_held_out
from nbllm.errors import NbllmError, SettingError
from nbllm.evaluation.candidates import Candidate
from nbllm.formats.file_types import as_file_type, note_requantizing
from nbllm.formats.imatrix import read_imatrix, write_imatrix
from nbllm.formats.other_parts import note_other_parts
from nbllm.formats.output import check_space, claim_outputs, side_output
from nbllm.models.loading import open_model
from nbllm.models.weights import Tuning
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import read_rounding_data
from nbllm.quantizing.layers import Task
from nbllm.quantizing.model import Rounded
from nbllm.settings import DataSource, PathLike, QuantizeSettings
from nbllm.summary.quantized_model import QuantizedModel, check_quantized
from nbllm.summary.rounded_file import Rounding, write_rounded
from nbllm.summary.written_model import describe_written
from nbllm.training.logs import check_tensorboard


@custody.job()
def quantize(
    model: PathLike,
    text: DataSource | None,
    output: PathLike,
    settings: QuantizeSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> QuantizedModel:
    """Rounds the model so that its outputs on `text` change least. With an `imatrix`, `text` may be None.

    If `on_progress` raises `Cancel` during the `steps`, a checkpoint is written before it is raised again.
    """
    settings = settings or QuantizeSettings()
    started = time.monotonic()
    sources = [*listed(text), *listed(settings.val_file)]
    if not listed(text):
        if settings.imatrix is None:
            raise NbllmError("No data was given. `nbllm convert --type` quantizes without any.")
        for setting in ("save_imatrix", "val_file"):
            if getattr(settings, setting) is not None:
                raise SettingError(setting, "needs data to round with: give -f")
    outputs = [output, settings.save_imatrix, settings.log]
    claim_outputs(outputs, [model, *sources, settings.imatrix, settings.chat_template], sources)
    check_tensorboard(settings, model)
    with opened_with_held_out(text, settings.val_file, settings.val_split, settings) as files:
        exact = open_model(model, settings)
        claim_outputs(outputs, exact.paths + [each.path for group in files for each in group])
        imatrix = None if settings.imatrix is None else read_imatrix(Path(settings.imatrix), exact)
        plain = as_file_type(exact, settings.type, is_calibrated=True)
        check_space(Path(output), plain.nbytes)
        data = read_rounding_data(exact, files, settings, on_progress) if files[0] else None
    note_other_parts(exact)
    note_requantizing(exact, plain)

    def save_imatrix(rounded: Rounded) -> None:
        if data and settings.save_imatrix is not None:
            names = [Path(file.name).name for file in files[0]]  # the user's folders are private
            chunks = -(-rounded.tokens // data.context)
            with side_output():
                write_imatrix(Path(settings.save_imatrix), rounded.importance, names, chunks, data.context)

    task = Task(exact, plain, imatrix=imatrix)
    teacher = Candidate(exact.name, exact, Tuning())
    lacks_imatrix = settings.save_imatrix is not None and not (
        settings.resume and Path(settings.save_imatrix).exists()
    )
    rounding = Rounding(task, teacher, plain, save_imatrix, lacks_imatrix, started)
    file = write_rounded(rounding, data, Path(output), settings, on_progress)
    written = describe_written(Path(output), settings.type, plain.tensors)
    return check_quantized(written, task, file, settings.threads)
