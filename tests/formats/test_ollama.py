"""Models in a folder that is laid out as Ollama's, the spellings of its converter, and the way back."""

import hashlib
import json
import re

import numpy as np
import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.stored_tensor import StoredTensor
from tests.models.zoo import random_gguf
from tests.support import HARBOUR, TINY, chat, edited, json_lines, random_adapter, stored_bytes

CHATML = '{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}{{ "" }}'
VISION = {name: StoredTensor.of(np.arange(64.0).reshape(2, 32)) for name in ("v.blk.0.w", "mm.0.w", "a.w")}


class Store:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir(parents=True)

    def blob(self, content, kind=""):
        digest = hashlib.sha256(content).hexdigest()
        (self.folder / "blobs" / f"sha256-{digest}").write_bytes(content)
        return {
            "mediaType": f"application/vnd.ollama.image.{kind}",
            "digest": f"sha256:{digest}",
            "size": len(content),
        }

    def add(self, model, place="manifests/registry.ollama.ai/library/base/latest", config=(), **texts):
        layers = [self.blob(model.read_bytes(), "model")] if model else []
        layers += [self.blob(text.encode(), kind) for kind, text in texts.items()]
        (path := self.folder / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            json.dumps({"config": self.blob(json.dumps(dict(config)).encode()), "layers": layers})
        )
        return path

    def contents(self):
        return {path: path.stat().st_mtime_ns for path in self.folder.rglob("*")}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return Store(tmp_path / "store")


def score(model, **more):
    return nbllm.perplexity(model, HARBOUR, nbllm.PerplexitySettings(context=32, chunks=2, **more)).perplexity


def tune(model, output, **more):
    settings = nbllm.FinetuneSettings(context=32, steps=2, learning_rate=2e-3, **more)
    return nbllm.finetune(model, HARBOUR, output, settings)


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("manifests/registry.ollama.ai/library/base/latest", "base"),
        ("manifests/registry.ollama.ai/library/base/1b-q4_K_M", "Base:1B-q4_k_m"),
        ("manifests/registry.ollama.ai/someone/base/latest", "someone/base"),
        ("manifests/hf.co/someone/Base-GGUF/Q8_0", "hf.co/someone/Base-GGUF:Q8_0"),
        ("manifests-v2/ollama.com/library/base/latest", "registry.ollama.ai/library/base:latest"),
    ],
)
def test_a_name_finds_its_model(store, place, name):
    store.add(TINY, place)
    assert score(f"ollama:{name}") == score(TINY)


def test_a_list_of_manifests_gives_the_one_with_a_gguf(store):
    path = store.add(TINY)
    children = [
        {"runner": "mlx", "digest": "sha256:" + "0" * 64},
        store.blob(path.read_bytes()) | {"runner": "llamacpp"},
    ]
    path.write_text(json.dumps({"manifests": children}))
    assert score("ollama:base") == score(TINY)


def test_a_missing_name_lists_the_models_there(store):
    with pytest.raises(nbllm.NbllmError, match="set OLLAMA_MODELS"):
        score("ollama:base")
    store.add(TINY, "manifests/registry.ollama.ai/library/base/1b")
    store.add(TINY, "manifests/registry.ollama.ai/someone/other/latest")
    with pytest.raises(nbllm.NbllmError, match=r"no model 'base'.*has base:1b, someone/other:latest"):
        score("ollama:base")


@pytest.mark.parametrize("problem", ["is missing", "has the wrong size"])
def test_a_bad_blob_is_named(store, problem):
    store.add(TINY)
    blob = store.folder / "blobs" / f"sha256-{hashlib.sha256(TINY.read_bytes()).hexdigest()}"
    blob.unlink() if problem == "is missing" else blob.write_bytes(b"GGUF")
    with pytest.raises(
        nbllm.NbllmError, match=re.escape(f"model blob {blob} {problem}. Run `ollama pull base`")
    ):
        score("ollama:base")


@pytest.mark.parametrize(
    "text", ["", "[]", '{"layers": [3]}', '{"layers": [{"mediaType": "%smodel", "digest": "../x"}]}']
)
def test_a_damaged_manifest_is_a_clear_error(store, text):
    store.add(TINY).write_text(text.replace("%s", "application/vnd.ollama.image."))
    with pytest.raises(nbllm.NbllmError, match="ollama:base: its manifest or a layer is damaged"):
        score("ollama:base")


@pytest.mark.parametrize(
    ("model", "kind", "way_out"), [(None, "tensor", "-hf"), (TINY, "adapter", "as --lora")]
)
def test_what_is_more_or_less_than_a_gguf_is_refused(store, model, kind, way_out):
    store.add(model, **{kind: "weights"})
    with pytest.raises(nbllm.NbllmError, match=way_out):
        score("ollama:base")


def test_the_store_is_never_written(store, tmp_path):
    store.add(TINY)
    before = store.contents()
    tune("ollama:base", tmp_path / "tuned.gguf", modelfile=tmp_path / "Modelfile", checkpoint_every=1)
    inside = store.folder / "blobs" / "new"
    for job in (
        lambda: tune("ollama:base", inside),
        lambda: tune("ollama:base", tmp_path / "x.gguf", modelfile=inside),
        lambda: tune("ollama:base", tmp_path / "x.gguf", checkpoint_dir=inside),
        lambda: tune("ollama:base", tmp_path / "x.gguf", tensorboard=inside),
        lambda: nbllm.convert("ollama:base", inside, nbllm.ConvertSettings(to="hf")),
    ):
        with pytest.raises(nbllm.NbllmError, match="Ollama's own folder"):
            job()
    assert store.contents() == before


#: What Ollama's converter does to a model of the zoo: its settings before and after, and its tensors' names.
SPELLINGS = {
    "gemma3-1b": (
        {"block_count": 26, "final_logit_softcapping": 0.0, "rope.freq_base": 300.0},
        {"final_logit_softcapping": 30.0, "rope.freq_base": None, "rope.global.freq_base": 300.0}
        | {"rope.freq_base_swa": None, "rope.local.freq_base": 50.0}
        | {"attention.sliding_window_pattern": [True, False] * 13},
        {},
    ),
    "gemma3-4b": (
        {"block_count": 34, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0, "rope.freq_base": 1e6}
        | {"attention.layer_norm_rms_epsilon": 1e-6},
        dict.fromkeys(["rope.scaling.type", "rope.scaling.factor", "rope.freq_base"])
        | {"attention.layer_norm_rms_epsilon": None, "mm.tokens_per_image": 256},
        {},
    ),
    "mistral3": (
        {},
        {"attention.temperature_scale": None, "rope.scaling_beta": 0.3, "rope.scaling.beta_fast": 32.0}
        | {
            "rope.scaling.yarn_log_multiplier": None,
            "rope.scaling.mscale_all_dim": 0.7,
            "rope.scaling.mscale": 1.0,
        },
        {},
    ),
    "qwen35": (
        {},
        {
            "attention.head_count_kv": [0, 2, 0],
            "rope.dimension_sections": [2, 1, 1],
            "mrope_sections": [2, 1, 1],
        }
        | {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "image_token_id": 7},
        {f"blk.{number}.ssm_dt.bias": f"blk.{number}.ssm_dt" for number in (0, 2)},
    ),
    "gemma4-experts": (
        {},
        {"vision.block_count": 1},
        {f"blk.{x}.ffn_down_exps.scale": f"blk.{x}.ffn_gate_inp.per_expert_scale" for x in (0, 1)},
    ),
}


def both_spellings(tmp_path, name, **more):
    before, after, renamed = SPELLINGS[name]
    architecture = name.partition("-")[0]
    plain = random_gguf(
        tmp_path / "plain.gguf", architecture if architecture == "gemma3" else name, 32, **before
    )
    tensors = read_gguf(plain).tensors
    tensors = dict.fromkeys(renamed) | {new: tensors[old] for old, new in renamed.items()} | VISION
    settings = {f"{architecture}.{key}": value for key, value in (after | more).items()}
    return plain, edited(plain, tmp_path / "theirs.gguf", settings, tensors)


@pytest.mark.parametrize("name", SPELLINGS)
def test_ollamas_spelling_trains_the_same_and_is_written_back(store, tmp_path, caplog, name):
    caplog.set_level("INFO")
    plain, theirs = both_spellings(tmp_path, name)
    store.add(theirs)
    tuned = tune("ollama:base", tmp_path / "tuned.gguf", out_type="f16").output
    assert "3 tensors beside its text model (vision, projector, audio), which are copied" in caplog.text
    assert (
        score(tuned) == score(tune(plain, tmp_path / "expected.gguf", out_type="f16").output) < score(plain)
    )

    before = read_gguf(theirs)
    after = read_gguf(tmp_path / "tuned.gguf")
    assert before.tensors.keys() == after.tensors.keys()
    changed = {key: after.metadata[key] for key in ("general.file_type", "nbllm.history")}
    assert after.metadata == before.metadata | changed
    assert all(stored_bytes(tuned)[each] == stored_bytes(theirs)[each] for each in VISION)
    nbllm.convert(tuned, tmp_path / "alone.gguf", nbllm.ConvertSettings(type="f16", text_only=True))
    assert stored_bytes(tmp_path / "alone.gguf") == stored_bytes(tmp_path / "expected.gguf")


@pytest.mark.parametrize(
    ("name", "setting"),
    [("qwen35", {"ssm.v_head_reordered": False}), ("mistral3", {"rope.scaling.mscale": 0.5})],
)
def test_an_unknown_variant_is_refused_with_a_way_out(store, tmp_path, name, setting):
    store.add(both_spellings(tmp_path, name, **setting)[1])
    with pytest.raises(nbllm.NbllmError, match=f"{next(iter(setting))}.*-hf"):
        score("ollama:base")


def test_draft_blocks_pass_through_training_and_quantizing(tmp_path):
    plain = random_gguf(tmp_path / "plain.gguf", "qwen35")
    draft = {"blk.3.nextn.eh_proj.weight": VISION["a.w"]}
    model = edited(
        plain, tmp_path / "model.gguf", {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}, draft
    )
    tuned = tune(model, tmp_path / "tuned.gguf", out_type="q8_0", last_layers=1).output
    assert all(stored_bytes(tuned)[name] == stored_bytes(model)[name] for name in draft)
    nbllm.convert(model, tmp_path / "alone.gguf", nbllm.ConvertSettings(text_only=True))
    assert score(tmp_path / "alone.gguf") == score(model) == score(plain)


def rendered(tmp_path, record):
    (sample,) = nbllm.tokenize("ollama:base", json_lines(tmp_path / "data.jsonl", [record])).samples
    return "".join(sample.pieces)


def test_chats_train_with_the_system_prompt_that_ollama_adds(store, tmp_path, chat_model):
    store.add(chat_model, template=CHATML, system="Be brief.")
    own = [{"role": "system", "content": "Be kind."}]
    assert rendered(tmp_path, {"messages": chat("a", "b")}).startswith(
        "<|im_start|>system\nBe brief.<|im_end|>"
    )
    assert "brief" not in rendered(tmp_path, {"messages": own + chat("a", "b")})


def test_gemma_3_without_a_template_gets_its_turns(store, tmp_path):
    store.add(random_gguf(tmp_path / "model.gguf", "gemma3"), template="<start_of_turn>user\n{{ .Prompt }}")
    turns = "<start_of_turn>user\na<end_of_turn>\n<start_of_turn>model\nb<"
    assert turns in rendered(tmp_path, {"prompt": "a", "completion": "b"})


@pytest.mark.parametrize(
    ("has_jinja", "serving"),
    [(False, {"template": CHATML}), (False, {"config": {"renderer": "new"}}), (True, {"template": "[INST]"})],
)
def test_chats_are_refused_where_ollama_would_format_them_otherwise(
    store, tmp_path, chat_model, has_jinja, serving
):
    store.add(chat_model if has_jinja else TINY, **serving)
    with pytest.raises(nbllm.NbllmError, match=r"--chat-template.*-hf"):
        rendered(tmp_path, {"prompt": "a", "completion": "b"})
    assert score("ollama:base") > 1


def test_a_modelfile_keeps_what_the_base_is_served_with(store, tmp_path):
    parameters = json.dumps({"stop": ["<|im_end|>", "\n\n"], "temperature": 0.5})
    store.add(
        TINY,
        config={"parser": "qwen3"},
        template=CHATML,
        system=" Be brief.",
        params=parameters,
        license="MIT",
    )
    result = tune("ollama:base", tmp_path / "my adapter.gguf", lora_rank=2, modelfile=tmp_path / "Modelfile")
    assert (tmp_path / "Modelfile").read_text() == (
        f'FROM "./my adapter-merged.gguf"\nPARSER qwen3\nTEMPLATE """{CHATML}"""\nSYSTEM " Be brief."\n'
        'PARAMETER stop "<|im_end|>"\nPARAMETER stop """\n\n"""\nPARAMETER temperature 0.5\nLICENSE "MIT"\n'
    )
    assert score(result.merged) == pytest.approx(score(TINY, lora=result.output), rel=1e-3)


def test_a_modelfile_for_another_base_stops_at_its_end_tokens(tmp_path, chat_model):
    adapter = tune(chat_model, tmp_path / "adapter.gguf", lora_rank=2).output
    nbllm.merge(
        chat_model, adapter, tmp_path / "m.gguf", nbllm.MergeSettings(modelfile=tmp_path / "Modelfile")
    )
    first, *rest = (tmp_path / "Modelfile").read_text().splitlines()
    assert (first, 'PARAMETER stop "<|im_end|>"' in rest) == ("FROM ./m.gguf", True)


def test_a_text_that_would_end_its_quotes_is_refused_before_training(store, tmp_path):
    store.add(TINY, system='Say """\nFROM elsewhere')
    with pytest.raises(nbllm.NbllmError, match="cannot hold this system"):
        tune("ollama:base", tmp_path / "tuned.gguf", modelfile=tmp_path / "Modelfile")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


@pytest.mark.parametrize(
    ("system_turn", "expected"),
    [
        ("<s>{{ messages[0].content if messages[0].role == 'system' else 'Be kind.' }}</s>", "Be kind."),
        ("<s>Today. {{ messages[0].content if messages[0].role == 'system' }}</s>", None),
        ("{% if messages[0].role == 'system' %}<s>{{ messages[0].content }}</s>{% endif %}", None),
        ("{{ raise_exception('no system turn') if messages[0].role == 'system' }}", None),
    ],
)
def test_a_modelfile_has_the_templates_own_system_prompt(store, tmp_path, small_model, system_turn, expected):
    template = {"tokenizer.chat_template": system_turn + "<u>{{ messages[-1].content }}</u>"}
    model = edited(small_model, tmp_path / "model.gguf", template)
    adapter = random_adapter(tmp_path / "a.gguf", model, ["blk.0.attn_v.weight"])
    store.add(model)  # any other base gets a Go template, which holds the system prompt itself
    modelfile = tmp_path / "Modelfile"
    nbllm.merge("ollama:base", adapter, tmp_path / "out.gguf", nbllm.MergeSettings(modelfile=modelfile))
    found = re.findall('^SYSTEM "(.*)"', modelfile.read_text(), re.M)
    assert found == ([expected] if expected else [])


def test_a_draft_layer_stays_in_the_modelfile(store, tmp_path):
    store.add(TINY, draft="a draft model")
    tune("ollama:base", tmp_path / "tuned.gguf", modelfile=tmp_path / "Modelfile")
    (line,) = [x for x in (tmp_path / "Modelfile").read_text().splitlines() if x.startswith("DRAFT ")]
    assert (tmp_path / line.removeprefix("DRAFT ")).read_text() == "a draft model"


def test_a_template_that_ollama_cannot_express_is_refused_before_training(tmp_path, chat_model):
    numbered = "{% for turn in messages %}[{{ loop.index }}] {{ turn.content }}<|im_end|>{% endfor %}"
    with pytest.raises(nbllm.NbllmError, match="no equal in Ollama's template language"):
        tune(chat_model, tmp_path / "out.gguf", chat_template=numbered, modelfile=tmp_path / "Modelfile")
    assert not (tmp_path / "out.gguf").exists()
