"""-ngl, -ot and --dry-run, on cards that are only planned for."""

import json
import re
import sys
from pathlib import Path

import pytest

from nbllm import NbllmError
from nbllm.backends.cuda.driver.card import Card
from nbllm.formats.gguf_reader import read_gguf
from nbllm.inference.scoring import Scoring, TokenLosses
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.planning.placement import Machine
from nbllm.settings import RunSettings
from nbllm.units import format_bytes, parse_size
from tests.support import HARBOUR, TINY, run

TUNE = "finetune -m model.gguf -f text.txt -c 32"
TINY_PLAN = f"finetune -m '{TINY}' -f '{HARBOUR}' -c 128 --dry-run"


def plan(nbllm, flags, line=f"{TUNE} --dry-run --assume-gpu 1G"):
    return json.loads(nbllm(f"{line} --json {flags}").stdout)


def owners(plan, buffer):
    return sorted({re.match(r"blk\.\d+|\w+", name)[0] for name in plan["placement"].get(buffer, [])})


@pytest.fixture
def cards(monkeypatch):
    cards = []
    monkeypatch.setattr("nbllm.planning.placement.find_cards", lambda *_: cards)
    return cards


@pytest.mark.parametrize(
    ("layers", "on_card"),
    [
        ("0", []),
        ("1", ["output_norm"]),
        ("2", ["blk.1", "output_norm"]),
        *(
            (layers, ["blk.0", "blk.1", "output_norm", "token_embd"])
            for layers in ("3", "99", "all", "auto", "-1")
        ),
    ],
)
def test_ngl_counts_as_llama_cpp_does(nbllm, layers, on_card):
    assert owners(plan(nbllm, f"-ngl {layers}"), "CUDA0") == on_card


def test_a_dry_run_predicts_the_run_and_writes_nothing(nbllm):
    flags = "--steps 25 -b 64 --log log.jsonl"
    planned = plan(nbllm, flags, f"{TUNE} --dry-run")
    assert sorted(path.name for path in Path().iterdir()) == ["model.gguf", "text.txt"]
    done = plan(nbllm, flags, TUNE)
    for field in ("output", "steps", "tokens_trained", "trainable_parameters"):
        assert planned[field] == done[field]


def test_a_dry_run_prints_placement_splits_copies_and_bytes(nbllm):
    text = nbllm(f"{TINY_PLAN} --assume-gpu 24G -ngl 3 -ot 'blk.[02].ffn_up=CUDA_Host'").stdout
    assert re.search(r"CUDA_Host +blk\.0,2\.ffn_up\n", text)
    assert re.search(r"CUDA0 .*blk\.3\.\*, output_norm\n", text)
    assert re.search(r"Splits in a step: \d+ \(.*CPU -> CUDA0", text)
    assert re.search(r"Copies in a step: \d+ \([\d.]+ MiB\)", text)
    assert re.search(r"\nCUDA0 +[\d.]+ MiB", text)


def test_a_dry_run_on_the_cpu_gives_the_memory_and_no_placement(nbllm):
    text = nbllm(f"{TINY_PLAN} -dev none").stdout
    assert re.search(r"\nCPU +[\d.]+ MiB", text)
    assert not re.search("Splits|Copies|blk", text)


def test_a_whole_model_on_the_card_is_one_split_that_copies_only_batch_and_results(nbllm):
    whole = plan(nbllm, "-ngl all")
    assert whole["splits"] == ["CUDA0"]
    assert whole["copied_bytes"] == 4 * (10 * 32 + 8)  # ten numbers for each token, and eight for the step


def test_a_partial_offload_crosses_to_the_card_and_back_once(nbllm):
    assert plan(nbllm, "-ngl 2")["splits"] == ["CPU", "CUDA0", "CPU"]


def test_a_tied_head_runs_on_the_card_while_its_weight_stays_on_the_cpu(nbllm):
    with_head, without = plan(nbllm, "-ngl 1"), plan(nbllm, r"-ngl 1 -ot '^output\.=CPU'")
    assert "token_embd" in owners(with_head, "CPU")
    assert with_head["copied_bytes"] > 2 * 261 * 24 * 4 > without["copied_bytes"]


def test_optimizer_state_lies_beside_its_weight_unless_offloaded(nbllm, monkeypatch):
    monkeypatch.setattr(
        "nbllm.backends.cuda.driver.memory.CardBuffer.alignment", 64
    )  # so the padding is the host's
    beside, offloaded = (plan(nbllm, flags)["buffers"] for flags in ("", "--offload-optimizer"))
    assert beside["CUDA0"]["state"] == offloaded["CPU"]["state"] > 0
    assert "state" not in offloaded["CUDA0"]


def test_the_first_matching_override_wins_and_a_pattern_may_hold_a_comma(nbllm):
    placed = plan(nbllm, r"-ot 'blk\.0{1,2}\.=CPU,blk=CUDA_Host' -ot .=CUDA0")
    assert (owners(placed, "CPU"), owners(placed, "CUDA_Host")) == (["blk.0"], ["blk.1"])


def test_a_plan_that_does_not_fit_gives_its_bytes_and_the_largest_ngl_that_does(nbllm):
    line = f"{TINY_PLAN} --assume-gpu 10M --no-recompute"
    error = nbllm(f"{line} -ngl all", code=1).stderr
    needed, most = re.search(r"needs ([\d,]+) bytes.*largest that fits is -ngl (\d+)", error).groups()
    assert int(needed.replace(",", "")) == sum(
        plan(nbllm, "--assume-gpu 1G", TINY_PLAN)["buffers"]["CUDA0"].values()
    )
    assert (
        plan(nbllm, f"-ngl {most}", line)["gpu_layers"]
        == plan(nbllm, "", line)["gpu_layers"]
        == int(most)
        > 0
    )
    nbllm(f"{line} -ngl {int(most) + 1}", code=1)


def test_recomputation_is_preferred_to_leaving_layers_on_the_cpu(nbllm):
    sizes = [
        sum(plan(nbllm, f"--assume-gpu 1G {x}", TINY_PLAN)["buffers"]["CUDA0"].values())
        for x in ("", "--recompute")
    ]
    squeezed = plan(nbllm, f"--assume-gpu {sum(sizes) / 2 / 0.95}", TINY_PLAN)
    assert (squeezed["gpu_layers"], squeezed["recompute"]) == (5, True)


def test_a_card_that_is_too_small_is_offered_leaner_ways(nbllm):
    error = nbllm(f"{TINY_PLAN} --assume-gpu 10M -ngl all", code=1).stderr
    for flags in ("--offload-optimizer", "--dtype bf16 -opt adamw8bit"):
        size = sum(plan(nbllm, f"--assume-gpu 10M -ngl all {flags}", TINY_PLAN)["buffers"]["CUDA0"].values())
        assert f"{flags} needs {format_bytes(size)} and fits" in error


def test_an_adapter_lies_beside_its_weight(nbllm):
    placed = plan(nbllm, r"--lora-rank 2 -ngl 2 -ot 'blk.1.ffn_up.weight$=CPU_Mapped'")["placement"]
    assert {"blk.0.attn_q.weight.lora_a", "blk.1.ffn_up.weight.lora_b"} <= set(placed["CPU"])
    assert "blk.1.attn_q.weight.lora_a" in placed["CUDA0"]


def test_further_cards_join_when_the_first_is_too_small_or_when_named(nbllm, cards):
    cards += [Card("CUDA0", "large", 2**30), Card("CUDA1", "large", 2**30)]
    assert list(plan(nbllm, "", TINY_PLAN)["placement"]) == ["CUDA0"]
    assert owners(plan(nbllm, "-dev CUDA1,CUDA0", TINY_PLAN), "CUDA1") == ["blk.0", "blk.1", "token_embd"]
    cards[:] = [Card("CUDA0", "small", 12 * 2**20), Card("CUDA1", "small", 12 * 2**20)]
    assert sorted(plan(nbllm, "-ngl all", TINY_PLAN)["placement"]) == ["CUDA0", "CUDA1"]


@pytest.mark.parametrize("layers", ["8", "all", "auto"])
def test_with_no_gpu_ngl_says_so_and_goes_on(nbllm, layers):
    notices = nbllm(f"{TUNE} --steps 1 -ngl {layers}").stderr
    assert ("no usable GPU" in notices) == (layers != "auto")
    assert "Using CPU" in notices


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (
            "-ot output_norm=CPU_Mapped",
            1,
            r"output_norm.weight is in the buffer CPU_Mapped, which cannot run AdamW.*=CPU'",
        ),
        ("-ot blk=CUDA0", 1, "-ot names CUDA0, but there is no usable GPU"),
        ("-dev CUDA0", 1, "-dev names CUDA0, but there is no usable GPU"),
        ("-ot nothing=CPU", 1, "matches no tensor"),
        ("--dry-run --assume-gpu 1G -ot blk=CUDA1", 1, "has only .*CUDA0"),
        ("--dry-run --assume-gpu 1G -dev CUDA1", 1, "not a usable GPU"),
        ("--dry-run --assume-gpu 10K -ot blk=CUDA0", 1, "Not even -ngl 0 fits"),
        ("-ot blk", 2, "REGEX=BUFFER"),
        ("-ot blk=GPU", 2, "REGEX=BUFFER"),
        ("-ot '(=CPU'", 2, "invalid pattern"),
        ("-ngl some", 2, "a count, auto or all"),
        ("-dev vulkan0", 2, "such as CUDA0"),
        ("--assume-gpu 8G", 2, "needs --dry-run"),
        ("--dry-run --assume-gpu 24", 2, "such as 24G"),
    ],
)
def test_a_placement_that_cannot_work_is_explained(nbllm, monkeypatch, flags, code, message):
    monkeypatch.setattr("nbllm.planning.budget.Program", lambda _: pytest.fail("memory was allocated"))
    assert re.search(message, nbllm(f"{TUNE} {flags}", code).stderr.splitlines()[-1])


def test_frozen_weights_can_be_mapped_or_loaded(nbllm):
    line = "perplexity -m model.gguf -f text.txt -c 64"
    mapped, loaded = nbllm(f"{line} -ot .=CPU_Mapped"), nbllm(f"{line} -ot .=CPU")
    assert mapped.stdout == loaded.stdout
    assert mapped.stderr.splitlines()[0] != loaded.stderr.splitlines()[0]


@pytest.fixture
def verdicts(monkeypatch, tmp_path):
    """Puts a function of a check and its back end in the place of running it, with an empty record."""
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0")
    monkeypatch.setattr("nbllm.backends.kernel_cache.kernel_folder", lambda target: tmp_path / target)
    return lambda function: monkeypatch.setattr("nbllm.backends.check.Check.run", function)


def scoring_work():
    return Scoring(TokenLosses(Body(Weights(read_gguf(TINY)), 64)))


def test_a_card_that_fails_its_check_stops_the_run_unless_ngl_is_auto(nbllm, cards, verdicts):
    cards.append(Card("CUDA0", "faulty", 2**30, identity="faulty"))
    verdicts(lambda check, _: {op: op != "RopeTable" for _, op in check.results})
    assert (
        "(faulty, f32 products) gives wrong results for RopeTable."
        in nbllm(f"{TUNE} -ngl all", code=1).stderr
    )
    notices = nbllm(f"{TUNE} --steps 1").stderr
    assert "wrong results for RopeTable. Going on with the CPU." in notices
    assert "Using CPU" in notices


def test_tensor_cores_that_fail_their_check_give_way(verdicts, cards, caplog):
    cards.append(Card("CUDA0", "faulty", 2**30, identity="faulty tensor cores"))
    verdicts(lambda _, backend: {"Linear": backend.precision.training == "f32"})
    work = scoring_work()
    plain, rounding = (Machine(RunSettings(matmul=each)) for each in ("f32", "bf16"))
    sizes = [
        machine.tested(work, machine.place(work)).memory.size(machine.gpus[0].buffer_type)
        for machine in (plain, rounding)
    ]
    assert "(faulty, bf16 products) gives wrong results for Linear. Going on with float32" in caplog.text
    assert (str(rounding.gpus[0]), sizes[1]) == ("CUDA0 (faulty, f32 products)", sizes[0])


def test_bf16_products_need_a_card_that_has_them(nbllm, cards, monkeypatch):
    monkeypatch.setattr("nbllm.planning.placement.has_products", lambda products: products == "f32")
    assert "--matmul bf16 changes nothing here" in nbllm(f"{TUNE} --steps 1 --matmul bf16").stderr
    for capability, flags, products in [
        ((7, 5), "--matmul bf16", "f32 products"),
        ((8, 0), "--matmul bf16", "bf16 products"),
        ((8, 0), "", "bf16 products in training"),
        ((8, 0), "--matmul f32", "f32 products"),
        ((8, 0), "-opt lbfgs", "f32 products"),
    ]:
        cards[:] = [Card("CUDA0", "card", 2**30, capability)]
        assert f"(card, {products})" in nbllm(f"{TUNE} --dry-run {flags}").stdout


def test_wgmma_that_fails_its_check_gives_way_to_the_portable_kernel(verdicts, cards, caplog):
    from nbllm.backends.cuda.first_use import kernels_of

    def kernels(schedule, backend):
        return {name.partition("_")[0] for name in kernels_of(schedule, backend)}

    cards.append(Card("CUDA0", "faulty", 2**30, (9, 0)))
    verdicts(lambda check, backend: {"Linear": "wgmma" not in kernels(check.schedule(backend), backend)})
    work, machine = scoring_work(), Machine(RunSettings(matmul="bf16"))
    placed, (gpu,) = machine.place(work), machine.gpus
    assert kernels(placed.memory.schedule, gpu) & {"mma", "wgmma"} == {"wgmma"}
    assert kernels(machine.tested(work, placed).memory.schedule, gpu) & {"mma", "wgmma"} == {"mma"}
    assert "wrong results for Linear. Going on without Hopper's own instructions." in caplog.text
    assert str(gpu) == "CUDA0 (faulty, bf16 products)"


def test_a_passed_check_is_remembered_for_that_card_alone(verdicts, cards):
    checked, work = [], scoring_work()
    verdicts(lambda _, backend: checked[-1].add(backend.card.identity) or {})
    for identity in "aaba":
        cards[:] = [Card("CUDA0", "card", 2**30, identity=identity)]
        checked.append(set())
        machine = Machine(RunSettings())
        machine.tested(work, machine.place(work))
    assert checked == [{"a"}, set(), {"b"}, set()]


WITHOUT_THE_EXTRA = """
import sys
sys.modules["numba_cuda"] = sys.modules["cuda"] = None
from nbllm_cli.main import main
main(sys.argv[1:])
"""


def test_planning_and_devices_work_without_the_cuda_extra(nbllm):
    assert "CUDA0" in run(
        sys.executable, "-c", WITHOUT_THE_EXTRA, *TUNE.split(), "--dry-run", "--assume-gpu", "8G"
    )
    assert "without its cuda extra" in run(sys.executable, "-c", WITHOUT_THE_EXTRA, "devices")


def test_devices_lists_buffers_and_checks_every_op(nbllm, monkeypatch):
    def no_cards():
        raise NbllmError("this test hides them")

    monkeypatch.setattr("nbllm.jobs.devices.find_cards", no_cards)
    found = json.loads(nbllm("devices --check --json").stdout)
    assert found["checks"] == {"CPU": dict.fromkeys(found["buffers"]["CPU"], True)}
    assert re.search(r"AdamW +yes +no\n", nbllm("devices").stdout)


@pytest.mark.parametrize(("text", "size"), [("48G", 48 * 2**30), ("1.5 gb", 3 * 2**29), ("512MiB", 2**29)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["big", "0G", "24"])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match="must be a size"):
        parse_size(text)
