"""Where a run writes, and its result: an adapter, or the model with its frozen tensors as they were."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nbllm import cluster
from nbllm.dtypes import dtype_named
from nbllm.errors import SettingError
from nbllm.formats.adapter import trained_on
from nbllm.formats.chat_format import TEMPLATE_KEY, ChatFormat
from nbllm.formats.file_types import note_larger_tensors, with_tensors
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.keeping_types import RoundingLoss, with_tuning_kept
from nbllm.formats.model_file import ModelFile
from nbllm.formats.other_parts import note_other_parts
from nbllm.formats.output import atomic_write, claim_outputs, settle, staging_path, unused_name
from nbllm.formats.rounds import Round, with_rounds
from nbllm.models.parametrization import Reader
from nbllm.models.selection import uses_lora
from nbllm.models.serving import modelfile_for, write_modelfile
from nbllm.models.weights import Weights
from nbllm.printing import shell_words
from nbllm.settings import FinetuneSettings, PathLike
from nbllm.settings.training import DEFAULT_ADAPTER, DEFAULT_OUTPUT
from nbllm.settings.writing import ADAPTER_TYPES, QUANTIZED_TYPES
from nbllm.training.checkpoints.store import CheckpointStore, first_values
from nbllm.training.setup import Training

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outputs:
    result: Path
    #: The file type of the tensors that train, if the user chose one.
    out_type: str | None
    chat: ChatFormat
    #: The base with the adapter folded in. Ollama takes no adapters, so a Modelfile needs it too.
    merged: Path | None
    #: Where a model that is to be quantized waits, as it was trained, until the run's memory is free.
    unrounded: Path | None
    modelfile: Path | None
    modelfile_text: str
    checkpoints: CheckpointStore
    #: The chat template that an adapter needs, since llama.cpp reads none from an adapter.
    template: Path | None = None
    #: A file that would replace another waits under a second name until it is known to be no worse.
    waiting: Mapping[Path, Path] = field(default_factory=dict)

    def staged(self, path: Path) -> Path:
        return self.waiting.get(path, path)

    @property
    def is_quantized_next(self) -> bool:
        return bool(self.merged or self.unrounded)


def _default_result(lora: bool, settings: FinetuneSettings) -> Path:
    def is_resumed(result: Path) -> bool:
        is_its_own = settings.checkpoint_dir is None  # or else the checkpoint may be another result's
        return settings.resume and is_its_own and CheckpointStore(result, settings).latest.exists()

    return unused_name(Path(DEFAULT_ADAPTER if lora else DEFAULT_OUTPUT), is_resumed)


def choose_outputs(
    model: ModelFile,
    output: PathLike | None,
    settings: FinetuneSettings,
    inputs: Sequence[object],
) -> Outputs:
    """Refuses any that cannot be written, or that would replace one of `inputs`."""
    lora = uses_lora(model, settings)
    if lora and settings.out_type not in (None, *ADAPTER_TYPES):
        suggestion = "--merged writes one quantized file, and --full trains the model itself"
        raise SettingError("out_type", f"must be f32, f16 or bf16 for an adapter. {suggestion}")
    if settings.merged is not None and not lora:
        raise SettingError("merged", "needs an adapter. This run writes a whole model; see --out-type")
    ranks = cluster.current()
    result = ranks.on_first(lambda: _default_result(lora, settings)) if output is None else Path(output)
    modelfile = Path(settings.modelfile) if settings.modelfile else None
    merged = None if settings.merged is None else Path(settings.merged)
    if lora and modelfile and not merged:
        merged = ranks.on_first(lambda: unused_name(result.with_stem(f"{result.stem}-merged")))
    paths = [result, merged, settings.log, settings.report, settings.suspects, modelfile]
    ranks.on_first(lambda: claim_outputs(paths, inputs))
    if merged or not lora:
        note_other_parts(model)
    if (merged or settings.out_type in QUANTIZED_TYPES) and settings.max_time is not None:
        log.info("--max-time covers the training. Rounding the result into one file takes more time.")
    store = CheckpointStore(result, settings)
    unrounded = store.unrounded if settings.out_type in QUANTIZED_TYPES else None
    waiting = ranks.on_first(lambda: {path: staging_path(path) for path in (result, merged) if path})
    return Outputs(
        result, settings.out_type, ChatFormat(), merged, unrounded, modelfile, "", store, waiting=waiting
    )


def with_chat_format(outputs: Outputs, training: Training, paths: Sequence[object]) -> Outputs:
    """Adds what a server must be told, once the data has settled it. `paths` are the run's inputs."""
    model = training.model
    outputs = replace(outputs, chat=training.chat)
    if outputs.modelfile:
        served = outputs.merged or outputs.result
        text = modelfile_for(model, training.chat, training.data.context, served, outputs.modelfile)
        return replace(outputs, modelfile_text=text)
    own, tuned = (each.get(TEMPLATE_KEY, str, "") for each in (model, training.chat.applied_to(model)))
    if training.weights.tuning.adapters and not outputs.merged and tuned != own:
        template = outputs.result.with_name(f"{outputs.result.name}.jinja")
        cluster.current().on_first(lambda: claim_outputs([template], paths))
        return replace(outputs, template=template)
    return outputs


def llama_server_command(
    base: ModelFile, model: str | None, adapter: str | None, outputs: Outputs
) -> str | None:
    """Serves `model`, or else the base. It is None for a base that is no GGUF."""
    if model is None and base.paths[0].suffix in (".json", ".safetensors"):
        return None
    words = ["llama-server", "-m", model or str(base.paths[0])]
    if adapter:
        words += ["--lora", adapter]
    if outputs.template and adapter == str(outputs.result):
        words += ["--chat-template-file", str(outputs.template)]
    return shell_words(words)


def _result(weights: Weights, outputs: Outputs, read: Reader, file_type: str | None) -> ModelFile:
    trained = weights.export(read)
    if outputs.out_type is None and not weights.tuning.adapters:
        has_changed = read is not first_values
        narrowed = with_tuning_kept(weights.model, trained, may_quantize=False, has_changed=has_changed)
        return outputs.chat.applied_to(narrowed)
    file_type = file_type or weights.tuning.dtype.name.lower()
    if weights.tuning.adapters:
        adapter = weights.tuning.adapters[0].file
        adapter = trained_on(adapter) if adapter.paths else adapter
        typed = {name: tensor.as_type(dtype_named(file_type)) for name, tensor in trained.items()}
        return outputs.chat.applied_to(replace(adapter, tensors=adapter.tensors | typed))
    return outputs.chat.applied_to(with_tensors(weights.model, trained, file_type))


def result_bytes(weights: Weights, outputs: Outputs) -> int:
    size = _result(weights, outputs, first_values, outputs.out_type).nbytes  # which reads no values
    if outputs.unrounded:
        size += _result(weights, outputs, first_values, None).nbytes
    return size + (weights.model.nbytes if outputs.merged else 0)


def write_result(weights: Weights, outputs: Outputs, read: Reader, own: Round, is_final: bool) -> None:
    """A model that is to be quantized with data is written as it was trained, unless this is final."""
    result = with_rounds(_result(weights, outputs, read, outputs.out_type), [own])
    unrounded = None if is_final else outputs.unrounded
    if unrounded:
        outputs.checkpoints.claim(create=True)
        write_gguf(with_rounds(_result(weights, outputs, read, None), [own]), unrounded)
    else:
        write_gguf(result, outputs.staged(outputs.result))
    if weights.tuning.adapters:
        return
    if not unrounded:
        RoundingLoss.of(weights.model, weights.export(read), result).warn(
            "An --out-type with more bits would keep the tuning."
        )
    if outputs.out_type:
        note_larger_tensors(result, outputs.out_type)
    if outputs.chat.template:
        log.info("The model's chat template is now the one that it was trained with.")


def publish(outputs: Outputs, model: ModelFile, are_good: Mapping[Path, bool]) -> Outputs:
    """Gives the files that were judged their names, and writes what goes beside them.

    A file that is worse, or was not judged, replaces nothing. The result says where each now is.
    """

    def placed(path: Path) -> Path:
        return (
            settle(outputs.staged(path), path, are_good[path]) if path in are_good else outputs.staged(path)
        )

    result = placed(outputs.result)
    merged = outputs.merged and placed(outputs.merged)
    template = outputs.template and result.with_name(f"{result.name}.jinja")
    if template:
        with atomic_write(template) as temporary:
            temporary.write_bytes(outputs.chat.applied_to(model).get(TEMPLATE_KEY, str).encode())
    served = merged or result
    is_named = served == (outputs.merged or outputs.result) and served.exists()
    modelfile = outputs.modelfile if is_named else None
    if modelfile:
        write_modelfile(modelfile, outputs.modelfile_text)
    return replace(outputs, result=result, merged=merged, template=template, modelfile=modelfile, waiting={})
