"""There and back with Ollama itself: its converter, its store, our Modelfile, and its engine."""

import io
import json
import shutil
from contextlib import closing
from datetime import date

import numpy as np
import pytest
import safetensors.numpy

import nbllm
from nbllm.datasets.chat.template import ChatTemplate
from nbllm.models.loading import open_model
from nbllm.text.tokenizer import Tokenizer
from tests.models.running import Passes
from tests.peers.families import edit_experts, edit_json, pack_experts, save_model
from tests.peers.tools import llama_perplexity
from tests.support import HARBOUR, SMALL, chat, relative_error

PROMPT = "The keeper climbed the stairs and lit the lamp"
#: Ollama's converter knows each family by the class that also has vision.
CLASSES = {
    "qwen3_5_text": "Qwen3_5ForConditionalGeneration",
    "gemma4_text": "Gemma4ForConditionalGeneration",
    "ministral3": "Mistral3ForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForConditionalGeneration",
}
#: It counts on these keys of the released models, which transformers no longer writes.
OLDER_KEYS = {"global_head_dim": 32, "full_attention_interval": 3}


def as_released(folder, family):
    """In the layout of a model with vision, and with weights that Ollama's float16 holds exactly."""
    save_model(folder, family, sentencepiece=family == "gemma4_text")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {name: each.astype("float16").astype("float32") for name, each in tensors.items()}
    prefix = "language_model.model." if family == "ministral3" else "model.language_model."
    tensors = {name.replace("model.", prefix, 1): each for name, each in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text()) | OLDER_KEYS
    whole = {
        "architectures": [CLASSES[family]],
        "model_type": family.removesuffix("_text").replace("nistral", "stral"),
    }
    (folder / "config.json").write_text(json.dumps(whole | {"text_config": text}))


@pytest.mark.parametrize("family", CLASSES)
def test_its_conversion_is_the_same_model_and_the_tuned_one_goes_back(tmp_path, ollama, family):
    as_released(tmp_path / "hf", family)
    (tmp_path / "Base").write_text('FROM ./hf\nSYSTEM """Say "aye".\nBriefly."""\nPARAMETER stop " end "\n')
    ollama.create("base", tmp_path / "Base")
    nbllm.convert("ollama:base", tmp_path / "alone.gguf", nbllm.ConvertSettings(text_only=True, type="f32"))
    tokens = [np.random.default_rng(0).integers(400, size=80)]
    expected, actual = (Passes(open_model(x), tokens, 80).logits for x in (tmp_path / "hf", "ollama:base"))
    assert relative_error(actual, expected) < 1e-5
    ours = nbllm.perplexity("ollama:base", HARBOUR, nbllm.PerplexitySettings(context=64, chunks=4))
    theirs = llama_perplexity(tmp_path / "alone.gguf", HARBOUR, 64, "--chunks", 4)[0]
    assert ours.running_perplexity == pytest.approx(theirs, rel=1e-3)

    training = {"context": 32, "steps": 30, "learning_rate": 1e-2, "lora_rank": 8, "val_split": 0}
    settings = nbllm.FinetuneSettings(**training, modelfile=tmp_path / "Modelfile")
    tuned = nbllm.finetune("ollama:base", io.StringIO(PROMPT), tmp_path / "adapter.gguf", settings).merged
    ollama.create("tuned", tmp_path / "Modelfile")
    base, back = (ollama.ask("show", model=name) for name in ("base", "tuned"))
    assert [back[key] for key in ("system", "template", "parameters")] == [
        base[key] for key in ("system", "template", "parameters")
    ]
    greedy = {"temperature": 0, "num_predict": 6, "repeat_penalty": 1, "num_ctx": 64, "num_thread": 1}
    prompt = "<s>" * (family == "gemma4_text") + "The keeper"  # in Ollama, Gemma 4's renderer adds the BOS
    served = ollama.ask("generate", model="tuned", prompt=prompt, raw=True, options=greedy, keep_alive=0)
    written = nbllm.generate(tuned, "The keeper", nbllm.GenerateSettings(temperature=0, max_tokens=6))
    assert served["response"] == written.text
    assert PROMPT.startswith("The keeper" + written.text)


def gpt_oss_as_released(folder):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    save_model(
        folder,
        "gpt_oss",
        hidden_size=96,
        intermediate_size=64,
        head_dim=64,
        num_local_experts=2,
        sliding_window=60,
    )  # so no route can flip
    pack_experts(folder)
    older = {"experts_per_token": 2, "initial_context_length": 64, "rope_theta": 300.0, "rope_scaling": rope}
    edit_json(folder / "config.json", **older)


def qwen_vl_as_released(folder, family):
    save_model(folder, family).bfloat16().float().save_pretrained(folder)  # which float16 holds too
    config = json.loads((folder / "config.json").read_text())
    text, rope = config["text_config"], config["text_config"]["rope_parameters"]
    text |= {"rope_theta": rope["rope_theta"], "rope_scaling": rope}
    if family == "qwen3_vl_moe":
        text["num_experts"] = 7
        edit_experts(folder, lambda name, values: {name: values.swapaxes(1, 2).copy()})
    if family == "qwen2_5_vl":
        config = text | config
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text("{}")


def gemma_as_released(folder, family):
    """Gemma 3 is as its 1B model first came out: with 26 blocks, and Gemma 2's soft cap in the GGUF."""
    rope = {"full_attention": {"rope_type": "default", "rope_theta": 1e6}}
    rope["sliding_attention"] = {"rope_type": "default", "rope_theta": 1e4}
    changes = (
        {"num_hidden_layers": 26, "rope_parameters": rope, "sliding_window": 60}
        if family == "gemma3_text"
        else {}
    )
    model = save_model(folder, family, sentencepiece=True, **changes)
    for name, parameter in model.named_parameters():
        if ".post_" in name:  # so many random blocks at full strength would magnify Ollama's rounding
            parameter.data = parameter.data / 5 - 0.8
    model.save_pretrained(folder)
    nbllm.convert(folder, folder / "exported", nbllm.ConvertSettings(to="hf"))
    shutil.move(folder / "exported" / "tokenizer.model", folder)
    shutil.rmtree(folder / "exported")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_its_conversion_of_a_qwen_vl_is_the_same_model(tmp_path, ollama, family):
    """Its engine does not start on so small a vision tower."""
    qwen_vl_as_released(tmp_path / "hf", family)
    (tmp_path / "Base").write_text("FROM ./hf\n")
    ollama.create("base", tmp_path / "Base")
    tokens = [np.random.default_rng(0).integers(400, size=80)]
    expected, actual = (Passes(open_model(x), tokens, 80).logits for x in (tmp_path / "hf", "ollama:base"))
    assert relative_error(actual, expected) < 1e-5


RELEASED = {
    "gpt_oss": lambda folder, _: gpt_oss_as_released(folder),
    "lfm2": save_model,
    **dict.fromkeys(("gemma2", "gemma3_text"), gemma_as_released),
}


@pytest.mark.parametrize("family", RELEASED)
def test_its_conversion_has_the_tokens_and_the_probabilities_that_it_serves(tmp_path, ollama, family):
    """The windows are longer than the prompt, as Ollama 0.24 departs from transformers beyond them."""
    RELEASED[family](tmp_path / "hf", family)
    (tmp_path / "Base").write_text("FROM ./hf\n")
    ollama.create("base", tmp_path / "Base")
    nbllm.convert("ollama:base", tmp_path / "copy.gguf", nbllm.ConvertSettings(type="f16"))
    (tmp_path / "Copy").write_text("FROM ./copy.gguf\n")
    ollama.create("copy", tmp_path / "Copy")

    prompt, model = f"<s>{PROMPT}</s>The sea", open_model("ollama:base")
    tokens = Tokenizer(model).encode(prompt, parse_special=True)
    logits = Passes(model, [np.append(tokens, 0)], 64).logits[-1]
    ours = np.sort(logits - np.log(np.exp(logits).sum()))[:-6:-1]
    options = {"temperature": 0, "num_predict": 1, "num_ctx": 64, "num_thread": 1}
    for name in ("base", "copy"):
        served = ollama.ask(
            "generate",
            model=name,
            prompt=prompt,
            raw=True,
            options=options,
            logprobs=True,
            top_logprobs=5,
            keep_alive=0,
        )
        assert served["prompt_eval_count"] == len(tokens)
        theirs = [each["logprob"] for each in served["logprobs"][0]["top_logprobs"]]
        assert ours == pytest.approx(theirs, abs=0.05)  # its products and its cache are rounded


@pytest.mark.parametrize("system", ['SYSTEM "Be brief. "', ""], ids=["system", "none"])
@pytest.mark.parametrize("think", [None, False])
@pytest.mark.parametrize("renderer", ["gemma4", "gemma4-small"])
def test_a_chat_trains_as_its_built_in_renderer_serves_it(tmp_path, ollama, renderer, think, system):
    as_released(tmp_path / "hf", "gemma4_text")
    (tmp_path / "Base").write_text(f"FROM ./hf\nRENDERER {renderer}\n{system}\n")
    ollama.create("base", tmp_path / "Base")
    turns, model = chat(" Wind? ", "West. ", "Sea?"), open_model("ollama:base")
    served = ollama.ask(
        "chat", model="base", messages=turns, think=think, _debug_render_only=True, keep_alive=0
    )
    settings = nbllm.TextSettings(chat_template_kwargs={} if think is None else {"enable_thinking": think})
    with closing(ChatTemplate(model, Tokenizer(model), settings, date.min)) as template:
        assert template.render(turns, None, prompt=True) == served["_debug_info"][
            "rendered_template"
        ].replace("<bos>", "<s>")


def test_a_base_model_that_is_tuned_with_chatml_is_served_with_it_and_stops(tmp_path, ollama):
    nbllm.init(tmp_path / "base.gguf", nbllm.InitSettings(**SMALL | {"width": 64, "feed_forward": 128}))
    training = {"steps": 150, "learning_rate": 1e-2, "val_split": 0, "context": 128}
    serving = {"chat_template": "chatml", "system_prompt": "Be brief.", "modelfile": tmp_path / "Modelfile"}
    settings = nbllm.FinetuneSettings(**training, **serving)
    nbllm.finetune(tmp_path / "base.gguf", [chat("Wind?", "West.")], tmp_path / "tuned.gguf", settings)
    ollama.create("chatml", tmp_path / "Modelfile")
    greedy = {"temperature": 0, "num_predict": 20, "repeat_penalty": 1, "num_ctx": 256, "num_thread": 1}
    served = ollama.ask("chat", model="chatml", messages=chat("Wind?"), options=greedy, keep_alive=0)
    assert (served["message"]["content"], served["done_reason"]) == ("West.", "stop")
