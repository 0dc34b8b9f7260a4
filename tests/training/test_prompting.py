"""A result carries the system prompt and the variables that it was trained with."""

import functools
from dataclasses import replace

import pytest

import nbllm
from nbllm.formats.chat_format import CHATML, TEMPLATE_KEY
from nbllm.formats.gguf_reader import read_gguf
from nbllm.jobs.finetune import open_run
from nbllm.training.run import Conventions
from tests.support import chat, edited

CHATS = [chat("Wind?", "West."), chat("Tide?", "Ebb.")]
QUICK = nbllm.FinetuneSettings(steps=1, lora_rank=2, val_split=0, general_check=False, learning_rate=0.01)
MOODY = "{{ mood }}{{ 'Think. ' if enable_thinking }}{{ 'Unset. ' if enable_thinking is undefined }}" + CHATML
SWITCHED = CHATML.replace("{% endif %}", "{{ '<think>\\n' if thinking else '<think></think>' }}{% endif %}")


@pytest.fixture
def base(tmp_path, chat_model):
    return edited(chat_model, tmp_path / "base.gguf", {TEMPLATE_KEY: MOODY})


def tune(model, output, data=CHATS, **settings):
    return nbllm.finetune(model, data, output, replace(QUICK, **settings))


def first_sample(model, data=CHATS, **settings):
    return "".join(nbllm.tokenize(model, data, nbllm.TextSettings(**settings)).samples[0].pieces)


def trained_text(model, output, **settings):
    training, *_ = open_run(model, CHATS[:1], output, replace(QUICK, **settings), None)
    windows = training.data.training
    return b"".join(map(training.tokenizer.spell, windows.segment(windows.table[0]).tokens)).decode()


def test_a_template_gets_the_variables_of_a_server(base):
    assert first_sample(base).startswith("Think. <|im_start|>user")
    assert first_sample(base, chat_template_kwargs={"enable_thinking": None}).startswith("Unset. ")


def test_the_merged_file_and_a_second_round_have_both_and_flags_still_win(tmp_path, base):
    given = {"system_prompt": "Aye.", "chat_template_kwargs": {"mood": "Calm. ", "enable_thinking": False}}
    result = tune(base, tmp_path / "first.gguf", merged=tmp_path / "merged.gguf", **given)
    expected = "Calm. <|im_start|>system\nAye.<|im_end|>\n<|im_start|>user\nWind?"
    assert first_sample(result.merged).startswith(expected)
    assert trained_text(base, tmp_path / "second.gguf", lora=result.output).startswith(expected)
    overridden = first_sample(
        result.merged, system_prompt="No.", chat_template_kwargs={"enable_thinking": True}
    )
    assert overridden.startswith("Calm. Think. <|im_start|>system\nNo.<|im_end|>\n<|im_start|>user")

    def prompt_tokens(model, **settings):
        settings = nbllm.GenerateSettings(max_tokens=1, **settings)
        return nbllm.generate(model, CHATS[0][:1], settings).prompt_tokens

    assert prompt_tokens(base, lora=result.output) == prompt_tokens(base, **given) != prompt_tokens(base)


def test_a_second_tuning_replaces_the_defaults_in_the_template(tmp_path, base):
    first = tune(base, tmp_path / "first.gguf", lora_rank=None, system_prompt="First.").output
    second = tune(first, tmp_path / "second.gguf", lora_rank=None, system_prompt="Second.").output
    defaults, _, rest = read_gguf(tmp_path / second).get(TEMPLATE_KEY, str).partition("\n")
    assert ("Second." in defaults, "First." in defaults, rest) == (True, False, MOODY)


@pytest.mark.parametrize(
    ("prompts", "expected"), [(["A.", "A."], "A."), (["A.", "B."], ""), (["A.", ""], "")]
)
def test_a_system_prompt_that_every_record_has_is_carried(tmp_path, base, prompts, expected):
    records = [{"messages": turns, "system": text} for turns, text in zip(CHATS, prompts, strict=True)]
    tune(base, tmp_path / "out.gguf", records)
    assert read_gguf(tmp_path / "out.gguf").get("nbllm.chat.system_prompt", str, "") == expected


def test_reasoning_in_the_data_turns_the_templates_switch_on(tmp_path, chat_model):
    base = edited(chat_model, tmp_path / "base.gguf", {TEMPLATE_KEY: SWITCHED})
    thoughtful = [[*chat("Wind?"), {"role": "assistant", "content": "West.", "reasoning_content": "Look."}]]
    merged = tune(base, tmp_path / "out.gguf", thoughtful, merged=tmp_path / "merged.gguf").merged
    assert "<think>\nLook.\n</think>" in first_sample(merged, thoughtful)
    assert "Look." not in first_sample(base, thoughtful)


def test_an_adapter_with_its_bases_own_format_needs_no_command(tmp_path, chat_model):
    assert tune(chat_model, tmp_path / "out.gguf").server_command is None
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


def test_a_checkpoint_of_the_second_reading_goes_on_with_undefined_variables(tmp_path, base, monkeypatch):
    def stop(progress):
        if progress.phase == "train" and progress.done == 2:
            raise nbllm.Cancel

    settings = replace(QUICK, steps=4, merged=tmp_path / "merged.gguf")
    with monkeypatch.context() as earlier:
        earlier.setattr("nbllm.datasets.chat.template.server_variables", lambda _: {})
        earlier.setattr(
            "nbllm.jobs.finetune.Conventions", functools.partial(Conventions, prompts_as_served=False)
        )
        as_then = replace(settings, context=512, replay=0.0)
        nbllm.finetune(base, CHATS, tmp_path / "out.gguf", as_then, on_progress=stop)
    result = nbllm.finetune(base, CHATS, tmp_path / "out.gguf", replace(settings, resume=True))
    assert result.steps == 4
    assert first_sample(result.merged).startswith("Unset. ")


@pytest.mark.parametrize("round_", ["first.gguf", "second.gguf", "first-f16.gguf"])
def test_an_adapter_is_refused_on_a_model_that_holds_it(tmp_path, base, round_):
    merged = tune(base, tmp_path / "first.gguf", merged=tmp_path / "merged.gguf", steps=3).merged
    tune(base, tmp_path / "second.gguf", lora=tmp_path / "first.gguf", steps=3)
    nbllm.convert(tmp_path / "first.gguf", tmp_path / "first-f16.gguf", nbllm.ConvertSettings(type="f16"))
    with pytest.raises(nbllm.NbllmError, match="already has this adapter merged in"):
        nbllm.evaluate(merged, CHATS, nbllm.EvaluateSettings(compare=tmp_path / round_))


def test_a_new_adapter_on_a_merged_model_is_its_own(tmp_path, base):
    merged = tune(base, tmp_path / "first.gguf", merged=tmp_path / "merged.gguf", steps=3).merged
    other = [chat("Sky?", "Grey.")]
    assert tune(merged, tmp_path / "new.gguf", other, merged=tmp_path / "twice.gguf", steps=3).merged


@pytest.mark.parametrize(("context", "line"), [(512, False), (5000, True)])
def test_a_modelfile_has_room_for_the_trainings_context(tmp_path, base, context, line):
    tune(base, tmp_path / "out.gguf", context=context, modelfile=tmp_path / "Modelfile")
    text = (tmp_path / "Modelfile").read_text()
    assert ("PARAMETER num_ctx 5000\n" in text, "\nSYSTEM" in text) == (line, False)


def test_plain_text_trains_whatever_the_template_is(tmp_path, chat_model, short_text):
    broken = edited(chat_model, tmp_path / "base.gguf", {TEMPLATE_KEY: "{{ enable_thinking {% messages"})
    assert tune(broken, tmp_path / "out.gguf", short_text).steps == 1
