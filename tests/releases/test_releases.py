"""What each release wrote still opens. The pinned files never change."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest

import nbllm
from nbllm.formats import migrate
from nbllm.jobs.finetune import open_run
from tests.support import relative_error, stored_bytes, weights_of

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/facts.json"))
RUNS = [(x, run) for x in RELEASES for run in json.loads((x / "facts.json").read_text())["runs"]]
FIRST = Path(__file__).with_name("388006f")
SECOND = FIRST.with_name("1e11b34")
#: Its replies ended with a marker that was only text to the model, so they now end with EOS.
RUNS.remove((FIRST, "chats"))
first_release = pytest.mark.parametrize("release", [FIRST], ids=[FIRST.name])
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.fixture
def facts(release, tmp_path, monkeypatch, rounding_by_default):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "files"))
    return json.loads(Path("facts.json").read_text())


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_holds(ours, pinned):
    """Later releases may add fields, and another processor rounds in another order."""
    if isinstance(pinned, dict):
        for key in pinned.keys() - {"seconds"}:
            assert_holds(ours[key], pinned[key])
    elif isinstance(pinned, list):
        for own, theirs in zip(ours, pinned, strict=True):
            assert_holds(own, theirs)
    elif isinstance(pinned, float):
        assert ours == pytest.approx(pinned, rel=1e-3, abs=1e-5)
    else:
        assert ours == pinned


def test_the_first_release_is_pinned():
    assert "388006f" in [release.name for release in RELEASES]


@pytest.mark.parametrize(("release", "name"), RUNS, ids=[f"{x.name}-{name}" for x, name in RUNS])
def test_a_checkpoint_resumes_to_the_releases_log_and_result(release, facts, name):
    run, seen = facts["runs"][name], []
    settings = nbllm.FinetuneSettings(**run["settings"], resume=True, log="resumed.jsonl")
    result = nbllm.finetune(run["model"], run["data"], f"{name}.gguf", settings, on_progress=seen.append)
    assert next(each.done for each in seen if each.phase == "train") == facts["stopped_after"] + 1
    assert_holds(lines_of("resumed.jsonl"), lines_of(f"{name}.jsonl"))
    ours, pinned = weights_of(result.output), weights_of(release / f"{name}.gguf")
    assert ours.keys() == pinned.keys()
    assert max(relative_error(ours[tensor], pinned[tensor]) for tensor in pinned) < 1e-3


@every_release
def test_a_checkpoint_of_auto_goes_on_at_the_rate_that_its_trials_chose(facts):
    def as_of_auto(description):
        if "identity" in description:
            description["identity"]["settings"]["-lr"] = "auto"
            description["learning_rate"] = 0.007
        return migrate.checkpoint_of_version_1(description)

    run = facts["runs"]["lora"]
    settings = nbllm.FinetuneSettings(**run["settings"] | {"learning_rate": "auto"}, resume=True)
    with mock.patch("nbllm.formats.snapshot.checkpoint_of_version_1", as_of_auto):
        assert nbllm.finetune(run["model"], run["data"], "lora.gguf", settings).learning_rate == 0.007


@every_release
def test_every_setting_in_a_checkpoint_is_still_compared(facts):
    """A setting is known there by its name, so a new name would go unnoticed."""
    run = facts["runs"]["adamw"]
    settings = nbllm.FinetuneSettings(**run["settings"], resume=True)
    training, _ = open_run(run["model"], run["data"], "adamw.gguf", settings, None)
    assert len(training.saved.run.settings) > 20
    assert training.saved.run.settings.items() <= training.identity.settings.items()


@pytest.mark.parametrize("release", [SECOND], ids=[SECOND.name])
@pytest.mark.parametrize("job", ["quantize", "merge"])
def test_a_stopped_run_with_steps_gives_the_file_of_its_best_step(release, facts, job):
    """Both were stopped after three steps. Only the quantizing had a step that beat the rounding."""
    output = Path(f"{job}-steps.gguf")
    expected = stored_bytes(output)
    output.unlink()
    given = {"context": 32, "type": "q4_0", "resume": True}
    if job == "quantize":
        with mock.patch(
            "nbllm.jobs.quantize.check_quantized"
        ):  # which finds plain rounding better for this toy
            nbllm.quantize("wider.gguf", "text.txt", output, nbllm.QuantizeSettings(**given))
    else:
        nbllm.merge("q8_0.gguf", "lora.gguf", output, nbllm.MergeSettings(**given), text="text.txt")
    assert stored_bytes(output) == expected


@pytest.mark.parametrize("release", [SECOND], ids=[SECOND.name])
def test_a_teachers_cache_is_used(facts):
    run = facts["runs"]["taught"]
    seen = []
    settings = nbllm.FinetuneSettings(**run["settings"], resume=True)
    nbllm.finetune(run["model"], run["data"], "taught.gguf", settings, on_progress=seen.append)
    assert {each.phase for each in seen} == {"train", "held-out"}


@pytest.mark.parametrize("matmul", [None, "f32"])
@first_release
def test_a_checkpoint_from_before_auto_goes_on_in_float32(facts, matmul):
    run = facts["runs"]["lora"]
    settings = nbllm.FinetuneSettings(**run["settings"], resume=True, matmul=matmul)
    assert nbllm.finetune(run["model"], run["data"], "lora.gguf", settings).matmul == "f32"


def resume_chats(facts, **changes):
    run = facts["runs"]["chats"]
    settings = nbllm.FinetuneSettings(**run["settings"] | changes, resume=True, log="resumed.jsonl")
    return nbllm.finetune(run["model"], run["data"], "chats.gguf", settings)


@first_release
def test_a_checkpoint_whose_data_is_now_read_differently_says_so_and_goes_on(facts, caplog):
    result = resume_chats(facts)
    assert "now gives other tokens. 8 samples are trained to end with <|endoftext|>" in caplog.text
    assert (result.status, result.steps) == ("completed", 6)
    assert result.val_loss_after < result.val_loss_before
    done = [line for line in lines_of("chats.jsonl") if line.get("step", line.get("after_step")) <= 3]
    assert_holds(lines_of("resumed.jsonl")[: len(done)], done)


@first_release
def test_such_a_checkpoint_writes_its_very_weights_and_can_still_go_on(facts):
    saved = stored_bytes("chats.gguf.checkpoints/latest.checkpoint")
    assert stored_bytes(resume_chats(facts, steps=3).output).items() <= saved.items()
    assert resume_chats(facts).steps == 6


@first_release
def test_data_that_has_itself_changed_is_still_refused(facts):
    run = facts["runs"]["adamw"]
    Path("text.txt").write_text(Path("text.txt").read_text().upper())
    with pytest.raises(nbllm.NbllmError, match=r"the training data .* differs"):
        nbllm.finetune(
            run["model"], run["data"], "adamw.gguf", nbllm.FinetuneSettings(**run["settings"], resume=True)
        )


@every_release
def test_an_adapter_scores_merges_and_trains_on(facts):
    def perplexity(model, **settings):
        settings = nbllm.PerplexitySettings(context=32, chunks=1, **settings)
        return nbllm.perplexity(model, "text.txt", settings).perplexity

    expected = pytest.approx(facts["adapter_perplexity"], rel=1e-5)
    assert perplexity("model.gguf", lora="adapter.gguf") == expected
    assert perplexity(nbllm.merge("model.gguf", "adapter.gguf", "merged.gguf").output) == expected
    settings = nbllm.FinetuneSettings(context=32, steps=1, lora="adapter.gguf")
    assert nbllm.finetune("model.gguf", "text.txt", "more.gguf", settings).is_adapter


@every_release
def test_a_prompt_cache_is_used(facts):
    settings = nbllm.GenerateSettings(temperature=0, max_tokens=4, prompt_cache="prompt.cache")
    result = nbllm.generate("adamw.gguf", facts["prompt"], settings)
    assert (result.cached_tokens, result.tokens) == (result.prompt_tokens - 1, facts["continuation"])


@every_release
def test_token_losses_keep_their_fields(facts):
    settings = nbllm.PerplexitySettings(
        context=32, chunks=1, compare="adapter.gguf", token_losses="new.jsonl"
    )
    nbllm.perplexity("model.gguf", "text.txt", settings)
    assert_holds(lines_of("new.jsonl"), lines_of("token-losses.jsonl"))
