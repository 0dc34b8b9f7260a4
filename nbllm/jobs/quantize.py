"""Quantizes a model with data or an importance matrix, and measures what that costs."""

from pathlib import Path

from nbllm import file_guards
from nbllm.datasets.read.sources import listed, opened_with_held_out
from nbllm.errors import NbllmError, SettingError
from nbllm.formats.file_types import as_file_type, note_requantizing
from nbllm.formats.imatrix import read_imatrix, write_imatrix
from nbllm.formats.other_parts import note_other_parts
from nbllm.formats.output import check_space, claim_outputs, side_output
from nbllm.models.loading import open_model
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import read_rounding_data
from nbllm.quantizing.checking import QuantizedModel, check_quantized
from nbllm.quantizing.layers import Task
from nbllm.quantizing.model import Rounded
from nbllm.quantizing.writing import Rounding, describe_written, stopped_run_of, write_rounded
from nbllm.settings import DataSource, PathLike, QuantizeSettings


@file_guards.job()
def quantize(
    model: PathLike,
    text: DataSource | None,
    output: PathLike,
    settings: QuantizeSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> QuantizedModel:
    """Rounds the model so that its outputs on `text` change least. With an `imatrix`, `text` may be None."""
    settings = settings or QuantizeSettings()
    sources = [*listed(text), *listed(settings.val_file)]
    if not listed(text):
        if settings.imatrix is None:
            raise NbllmError("No data was given. `nbllm convert --type` quantizes without any.")
        for setting in ("save_imatrix", "val_file"):
            if getattr(settings, setting) is not None:
                raise SettingError(setting, "needs data to round with: give -f")
    outputs = [output, settings.save_imatrix]
    claim_outputs(outputs, [model, *sources, settings.imatrix, settings.chat_template], sources)
    with opened_with_held_out(text, settings.val_file, settings.val_split, settings) as files:
        exact = open_model(model, settings)
        claim_outputs(outputs, exact.paths + [each.path for group in files for each in group])
        imatrix = None if settings.imatrix is None else read_imatrix(Path(settings.imatrix), exact)
        plain = as_file_type(exact, settings.type, is_calibrated=True)
        check_space(Path(output), plain.nbytes)
        data = read_rounding_data(exact, (), files, settings, on_progress) if files[0] else None
    note_other_parts(exact)
    note_requantizing(exact, plain)

    def save_imatrix(rounded: Rounded) -> None:
        if data and settings.save_imatrix is not None:
            names = [Path(file.name).name for file in files[0]]  # the user's folders are private
            chunks = -(-rounded.tokens // data.context)
            with side_output():
                write_imatrix(Path(settings.save_imatrix), rounded.importance, names, chunks, data.context)

    task = Task(exact, plain, imatrix=imatrix)
    rounding = Rounding(
        task, plain, data, settings.max_memory, stopped_run_of(Path(output), settings), save_imatrix
    )
    general = write_rounded(rounding, Path(output), settings, on_progress)
    written = describe_written(Path(output), settings.type, plain.tensors)
    return check_quantized(written, task, data, general, settings)
