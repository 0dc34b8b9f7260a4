"""Reads Ollama's folder of models: a manifest for each name, which lists its layers as blobs."""

import json
import os
import re
from pathlib import Path
from typing import Any

from nbllm.errors import NbllmError
from nbllm.formats.model_file import Serving

PREFIX = "ollama:"
ANOTHER_COPY = "Get the model from Hugging Face instead, with -hf OWNER/NAME."
#: The newer folder comes first, as Ollama leaves the older one behind.
_MANIFESTS = "manifests-v2", "manifests"
_OWN_HOSTS = "ollama.com", "registry.ollama.ai"
_LAYER = "application/vnd.ollama.image."
_LARGEST_TEXT = 2**24


def store_folders() -> list[Path]:
    """Lists Ollama's folders: OLLAMA_MODELS, or else the user's own and that of Linux's service."""
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(given)]
    return [Path("~/.ollama/models").expanduser(), Path("/usr/share/ollama/.ollama/models")]


def _short_name(host: str, namespace: str, model: str, tag: str) -> str:
    if host not in _OWN_HOSTS:
        return f"{host}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace == "library" else f"{namespace}/{model}:{tag}"


def _manifests() -> dict[str, Path]:
    """Finds the manifests, by the names that `ollama list` shows."""
    found: dict[str, Path] = {}
    for folder in (store / each for store in store_folders() for each in _MANIFESTS):
        for path in sorted(folder.glob("*/*/*/[!.]*")):
            found.setdefault(_short_name(*path.parts[-4:]), path)
    return found


def _find(name: str) -> Path:
    """Finds a model's manifest. Letter case does not matter, as in Ollama."""
    *owners, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    host = owners[-2] if len(owners) > 1 else _OWN_HOSTS[0]
    namespace = owners[-1] if owners else "library"
    manifests = _manifests()
    wanted = _short_name(host, namespace, model, tag or "latest")
    for known, path in manifests.items():
        if known.lower() == wanted:
            return path
    places = " or ".join(map(str, store_folders()))
    if manifests:
        raise NbllmError(f"Ollama has no model {name!r} in {places}. It has {', '.join(manifests)}.")
    raise NbllmError(f"No Ollama models can be read in {places}. If they are elsewhere, set OLLAMA_MODELS.")


class _Model:
    def __init__(self, name: str) -> None:
        self._name = name
        path = _find(name)
        self._blobs = path.parents[4] / "blobs"
        self.manifest = json.loads(self.text(path))
        # A list has a manifest for each engine. That for llama.cpp needs the least translating.
        by_runner = {each.get("runner"): each for each in self.manifest.get("manifests") or ()}
        if child := by_runner.get("llamacpp") or by_runner.get("ollama") or by_runner.get("ggml"):
            if "layers" not in child:
                child = json.loads(self.text(self.blob(child, "manifest")))
            self.manifest = child

    def error(self, problem: str) -> NbllmError:
        return NbllmError(f"{PREFIX}{self._name}: {problem}")

    def blob(self, layer: dict[str, Any], kind: str) -> Path:
        digest = re.fullmatch("sha256[:-]([0-9a-fA-F]{64})", layer["digest"])
        if not digest:
            raise ValueError(f"{layer['digest']!r} is not a digest")
        path = self._blobs / f"sha256-{digest[1]}"
        if not path.is_file() or layer.get("size") not in (None, path.stat().st_size):
            problem = "has the wrong size" if path.exists() else "is missing"
            raise self.error(f"its {kind} blob {path} {problem}. Run `ollama pull {self._name}` again.")
        return path

    def layers(self, kind: str) -> list[Path]:
        listed = self.manifest.get("layers") or ()
        return [self.blob(layer, kind) for layer in listed if layer["mediaType"] == _LAYER + kind]

    def text(self, path: Path) -> str:
        if path.stat().st_size > _LARGEST_TEXT:
            raise ValueError(f"{path} is too large")
        return path.read_bytes().decode("utf-8-sig")

    def texts(self, kind: str) -> list[str]:
        return [self.text(path) for path in self.layers(kind)]

    def weights(self) -> Path:
        if adapters := self.layers("adapter"):
            raise self.error(f"it has an adapter. Name its base instead, and give {adapters[0]} as --lora.")
        weights = self.layers("model")
        if len(weights) != 1:
            raise self.error(
                f"it is not kept as one GGUF file, as cloud and MLX models are not. {ANOTHER_COPY}"
            )
        return weights[0]

    def serving(self) -> Serving:
        config = json.loads(self.text(self.blob(self.manifest["config"], "configuration")))
        parameters = {key: value for text in self.texts("params") for key, value in json.loads(text).items()}
        messages = [each for text in self.texts("messages") for each in json.loads(text)]
        templates = self.texts("prompt") + self.texts("template")
        system_prompts = self.texts("system")
        return Serving(
            template=templates[-1] if templates else None,
            system=system_prompts[-1] if system_prompts else None,
            parameters=parameters,
            messages=[{"role": str(each["role"]), "content": str(each["content"])} for each in messages],
            licenses=self.texts("license"),
            projectors=self.layers("projector"),
            drafts=self.layers("draft"),
            named={key: str(config[key]) for key in ("renderer", "parser", "requires") if config.get(key)},
        )


def find_pulled(name: str) -> tuple[Path, Serving]:
    """Returns the GGUF of a model that Ollama has, and what Ollama serves it with."""
    try:
        model = _Model(name)
        return model.weights(), model.serving()
    except OSError as error:
        raise NbllmError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise NbllmError(
            f"{PREFIX}{name}: its manifest or a layer is damaged ({error}). Run `ollama pull {name}` again."
        ) from None
