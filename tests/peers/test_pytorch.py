"""Small random llamas, saved by transformers and imported by nbllm."""

import re

import gguf
import numpy as np
import pytest

import nbllm
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.loading import open_model
from tests.peers.families import edit_json, save_model, token_losses, tokenizers, torch
from tests.peers.tools import import_peer, llama_perplexity
from tests.support import HARBOUR, LIGHTHOUSE, edited, logged, random_adapter, relative_error, weights_of


def in_gguf_layout(model, values_of):
    """The parameters that train, which with PEFT are the adapter's."""
    names, arrays = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3), {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        values, size = values_of(parameter).detach().numpy().copy(), model.config.head_dim
        name, half = re.fullmatch(
            r"(?:base_model.model.)?(.*?)(\.lora_[AB]|)(?:\.default)?\.weight", name
        ).groups()
        if name.endswith(("q_proj", "k_proj")) and half != ".lora_A":
            values = values[
                [row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(len(values))]
            ]
        arrays[f"{names.get_name(name)}.weight{half.lower()}"] = values
    return arrays


@pytest.mark.parametrize("micro_batch_size", [32, 96])
@pytest.mark.parametrize(
    ("optimizer", "rate", "momentum", "clip"),
    [("adamw", 1e-3, 0, 0), ("sgd", 0.1, 0, 0), ("sgd", 0.1, 0.9, 0.5)],
)
def test_three_steps(tmp_path, optimizer, rate, momentum, clip, micro_batch_size):
    theirs = save_model(tmp_path, tie_word_embeddings=True)
    before = in_gguf_layout(theirs, lambda parameter: parameter)
    tokens, losses = nbllm.tokenize(tmp_path, HARBOUR).tokens, []
    decay = 0 if momentum else 0.1  # PyTorch's SGD puts the decay into the velocity, and ours is decoupled
    stepper = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer](
        theirs.parameters(), rate, weight_decay=decay, **({"momentum": momentum} if momentum else {})
    )
    for step in range(3):
        loss = torch.cat(
            [token_losses(theirs, tokens[(3 * step + at) * 32 :][:33]) for at in range(3)]
        ).mean()
        stepper.zero_grad()
        loss.backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), clip) > clip
        stepper.step()
        losses.append(loss.item())

    settings = nbllm.FinetuneSettings(
        context=32, batch_size=96, micro_batch_size=micro_batch_size, steps=3, shuffle=False, val_split=0,
        optimizer=optimizer, learning_rate=rate, weight_decay=decay, log=tmp_path / "log",
        momentum=momentum, grad_clip=clip,
    )  # fmt: skip
    nbllm.finetune(tmp_path, HARBOUR, tmp_path / "out.gguf", settings)
    assert logged(tmp_path / "log", "loss") == pytest.approx(losses, abs=1e-5)
    ours = weights_of(tmp_path / "out.gguf")
    for name, after in in_gguf_layout(theirs, lambda parameter: parameter).items():
        assert relative_error(ours[name] - before[name], after - before[name]) < 1e-3, name


@pytest.mark.parametrize("recompute", [False, True])
def test_lora_gradients_match_pefts(tmp_path, recompute, record_property):
    peft, theirs = import_peer("peft"), save_model(tmp_path)
    config = peft.LoraConfig(r=5, lora_alpha=7, target_modules="all-linear", init_lora_weights=False)
    theirs = peft.get_peft_model(theirs, config)
    token_losses(theirs, nbllm.tokenize(tmp_path, HARBOUR).tokens[:65]).mean().backward()
    before = in_gguf_layout(theirs, lambda parameter: parameter)
    halves = {name: StoredTensor.of(values) for name, values in before.items()}
    nbllm.convert(tmp_path, tmp_path / "base.gguf")
    empty = random_adapter(tmp_path / "empty.gguf", tmp_path / "base.gguf", [], alpha=7.0)
    settings = nbllm.FinetuneSettings(
        context=64, steps=1, shuffle=False, val_split=0, optimizer="sgd", learning_rate=1, grad_clip=0,
        lora=edited(empty, tmp_path / "adapter.gguf", tensors=halves), recompute=recompute,
    )  # fmt: skip
    after = weights_of(nbllm.finetune(tmp_path, HARBOUR, tmp_path / "out.gguf", settings).output)
    gradients = in_gguf_layout(theirs, lambda parameter: parameter.grad)
    assert len(gradients) == len(after) == 3 * 7 * 2
    worst = max(relative_error(before[name] - after[name], gradients[name]) for name in gradients)
    record_property("worst_gradient_error", float(worst))
    assert worst < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_sharded_safetensors_import_exactly(tmp_path, dtype):
    theirs = save_model(tmp_path, dtype=dtype, shard_size="100kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    nbllm.convert(tmp_path, tmp_path / "out.gguf")
    np.testing.assert_equal(
        weights_of(tmp_path / "out.gguf"), in_gguf_layout(theirs, lambda parameter: parameter)
    )


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_the_imported_tokenizer_is_the_models_own(tmp_path, sentencepiece):
    save_model(tmp_path, sentencepiece=sentencepiece)
    expected = (
        tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(HARBOUR.read_text()).ids
    )
    assert nbllm.tokenize(tmp_path, HARBOUR).tokens == expected


@pytest.mark.parametrize("sentencepiece", [False, True], ids=["without-bos", "with-bos"])
@pytest.mark.parametrize("variant", ["llama-tied", "llama-3"])
def test_llama_cpp_scores_an_import_alike_chunk_by_chunk(tmp_path, variant, sentencepiece):
    save_model(tmp_path, variant, sentencepiece=sentencepiece)
    nbllm.convert(tmp_path, tmp_path / "out.gguf")
    ours = nbllm.perplexity(tmp_path, HARBOUR, nbllm.PerplexitySettings(context=101))
    running, stderr = llama_perplexity(tmp_path / "out.gguf", HARBOUR, 101)
    assert ours.running_perplexity == pytest.approx(running, rel=1e-4)
    assert ours.stderr == pytest.approx(stderr, rel=1e-4)


def test_an_output_may_lie_in_the_models_folder_but_not_replace_its_files(tmp_path):
    save_model(tmp_path)
    sizes = [nbllm.convert(tmp_path, tmp_path / "out.gguf").size_bytes for _ in range(2)]
    assert sizes[0] == sizes[1]
    with pytest.raises(nbllm.NbllmError, match="would overwrite"):
        nbllm.convert(tmp_path, tmp_path / "model.safetensors")


def test_a_folder_that_was_edited_on_windows_imports_the_same(tmp_path):
    save_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}\n{{ messages }}")
    clean = open_model(tmp_path).metadata
    assert clean["tokenizer.chat_template"].value == "{{ bos_token }}\n{{ messages }}"
    assert clean["tokenizer.ggml.eos_token_id"].value == 2
    for path in (*tmp_path.glob("*.json"), *tmp_path.glob("*.jinja")):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert open_model(tmp_path).metadata == clean


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: edit_json(at / "config.json", model_type="bert"), "architecture 'bert' is unknown"),
        (lambda at: edit_json(at / "config.json", hidden_act="gelu"), "hidden_act is 'gelu'"),
        (
            lambda at: edit_json(at / "config.json", rope_scaling={"type": "dynamic"}),
            "rope_type is 'dynamic'",
        ),
        (lambda at: edit_json(at / "config.json", hidden_size=None), "gives no hidden_size"),
        (lambda at: edit_json(at / "config.json", hidden_size="wide"), "malformed"),
        (lambda at: edit_json(at / "config.json", vocab_size=300), "the model only 300"),
        (lambda at: edit_json(at / "config.json", num_hidden_layers=2), "no use for the tensor"),
        (lambda at: edit_json(at / "tokenizer.json", pre_tokenizer={"type": "Whitespace"}), "unknown way"),
        (lambda at: edit_json(at / "tokenizer.json", pre_tokenizer={"type": "Novel"}), "tokenizer.json"),
        (lambda at: (at / "config.json").write_text("{"), "not valid JSON"),
        (lambda at: (at / "tokenizer.json").unlink(), "neither tokenizer.json nor"),
        (lambda at: next(at.glob("*.safetensors")).unlink(), "Cannot read .*safetensors"),
        (lambda at: next(at.glob("*.safetensors")).write_bytes(b"cut short"), "truncated or damaged"),
        (lambda at: edit_json(at / "model.safetensors.index.json", weight_map={"a": "../b"}), "same folder"),
        (lambda at: (at / "model.safetensors.index.json").unlink(), "no model.safetensors"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, damage, message):
    save_model(tmp_path, shard_size="100kB")
    damage(tmp_path)
    with pytest.raises(nbllm.NbllmError, match=message):
        nbllm.convert(tmp_path, tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_a_sentencepiece_model_file_imports(tmp_path):
    sentencepiece = import_peer("sentencepiece")
    save_model(tmp_path)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    sentencepiece.SentencePieceTrainer.train(
        input=LIGHTHOUSE, model_prefix=tmp_path / "tokenizer", model_type="bpe", vocab_size=400,
        byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(
        HARBOUR.read_text()
    )
    assert nbllm.tokenize(tmp_path, HARBOUR).tokens == expected


@pytest.mark.parametrize("stride", [7, 24, 48])
def test_strided_perplexity(tmp_path, stride, record_property):
    theirs, tokens, losses = save_model(tmp_path), nbllm.tokenize(tmp_path, HARBOUR).tokens, []
    for start in range(0, len(tokens), stride):
        if len(losses) < len(tokens) - 1:
            losses += token_losses(theirs, tokens[start : start + 49]).tolist()[len(losses) - start :]
    ours = nbllm.perplexity(
        tmp_path, HARBOUR, nbllm.PerplexitySettings(context=48, stride=stride, verbatim=True)
    )
    record_property("difference", float(ours.perplexity / np.exp(np.mean(losses)) - 1))
    assert (ours.tokens_scored, ours.perplexity) == (
        len(losses),
        pytest.approx(np.exp(np.mean(losses)), rel=1e-4),
    )
