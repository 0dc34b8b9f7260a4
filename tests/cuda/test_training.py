"""Whole commands on a card, be it real, emulated or simulated."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import nbllm
from nbllm.backends.check import check_kernels
from nbllm.backends.cuda.ops.sweep import Sweep
from nbllm.errors import NbllmError
from nbllm.graph import ops
from nbllm_cli.main import main
from tests.models.zoo import ZOO, random_gguf
from tests.support import (
    HARBOUR,
    LIGHTHOUSE,
    TINY,
    json_lines,
    logged,
    relative_error,
    require_cards,
    weights_of,
)

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def cards():
    return require_cards()


@pytest.fixture(scope="module")
def real_size(cards):
    if cards[0].model == "simulator":
        pytest.skip("too large for the simulator")


@pytest.fixture(scope="module")
def very_small(tmp_path_factory, cards):
    """Two blocks, so that -ngl 0, 1, 2 and all are four different placements. Its embedding is tied."""
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    nbllm.init(
        path, nbllm.InitSettings(width=8, feed_forward=12, layers=2, heads=2, kv_heads=1, vocabulary=258)
    )
    return path


def invoke(line, code=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def worst_disagreement(tmp_path, model, common, placement, error=relative_error):
    """Between the CPU's change to each tensor and the placement's. Also gives the latter's notices."""
    changes, before = [], weights_of(model)
    for flags in ("-dev none", f"{placement} --matmul f32"):
        result = invoke(f"finetune -m {model} {common} {flags} --out-type f32 -o {tmp_path / 'out.gguf'}")
        changes.append(
            {name: after - before[name] for name, after in weights_of(tmp_path / "out.gguf").items()}
        )
    return max(error(changes[1][name], changes[0][name]) for name in before), result.stderr


def error_but_for_one_element(actual, expected):
    """AdamW gives a gradient that cancels to about its ε a whole step, of a size that rounding decides."""
    worst = np.abs(actual - expected).argmax()
    return relative_error(np.delete(actual, worst), np.delete(expected, worst))


@pytest.mark.parametrize("layers", ["0", "1", "2", "all"])
def test_any_ngl_gives_the_cpus_update(tmp_path, very_small, cards, layers, monkeypatch, record_property):
    if cards[0].model == "simulator":  # where the first-use check takes a minute, and repeats the op harness
        monkeypatch.setattr("nbllm.backends.cuda.first_use._require", lambda *_: None)
    common = "-p 'a gale' -val-split 0 --steps 1 -opt sgd -lr 0.1"
    worst, notices = worst_disagreement(tmp_path, very_small, common, f"-ngl {layers}")
    record_property("worst_disagreement", float(worst))
    assert worst < 1e-3
    using = next(line for line in notices.splitlines() if line.startswith("Using"))
    assert ("CUDA0 (" in using, "CPU (" in using) == (layers != "0", layers != "all")


@pytest.mark.parametrize(
    ("placement", "batch"),
    [
        ("-ngl all", "-b 40"),
        ("-ngl all", "-b 80 -ub 40"),
        ("-ngl 3", "-b 80 -ub 40"),
        ("-ngl all --offload-optimizer", "-b 40"),
        ("-ngl 2 --offload-optimizer", "-b 80 -ub 40"),
        ("-ngl all -ot token_embd=CPU,ffn_up=CUDA_Host", "-b 40"),
        ("-ngl 0 -ot 'token_embd|attn_k=CUDA0'", "-b 80 -ub 40"),
        ("-ngl all -dev CUDA0,CUDA1", "-b 40"),
        ("-ngl 4 -dev CUDA1,CUDA0 -ot token_embd=CUDA1", "-b 80 -ub 40"),
    ],
)
def test_several_steps(tmp_path, cards, real_size, placement, batch):
    if "CUDA1" in placement and len(cards) < 2:
        pytest.skip("needs two cards")
    common = f"-f {HARBOUR} -c 40 {batch} --steps 2 -wd 0.1"
    assert worst_disagreement(tmp_path, TINY, f"{common} -opt sgd -lr 0.1", placement)[0] < 1e-4
    assert (
        worst_disagreement(tmp_path, TINY, f"{common} -lr 1e-3", placement, error_but_for_one_element)[0]
        < 1e-3
    )


@pytest.mark.parametrize("layers", ["2", "all"])
def test_perplexity_of_16_bit_weights(real_size, layers):
    line = f"perplexity -m {TINY} -f {LIGHTHOUSE} -c 200 -b 600 --chunks 4 --json -ngl "
    expected, actual = (
        json.loads(invoke(line + each).stdout)["running_perplexity"] for each in ("0", layers)
    )
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("layers", ["2", "all"])
def test_lora_on_a_quantized_base_with_recomputation(tmp_path, real_size, quantized_model, layers):
    line = f"finetune -m {quantized_model} -f {HARBOUR} -c 24 --steps 2 -val-split 0"
    line += " -opt sgd --momentum 0.5 -lr 1 --matmul f32"
    invoke(f"{line} -dev none -o {tmp_path / 'cpu.gguf'}")
    invoke(f"{line} -ngl {layers} --recompute -o {tmp_path / 'card.gguf'}")
    expected, actual = (weights_of(tmp_path / name) for name in ("cpu.gguf", "card.gguf"))
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-4


@pytest.mark.parametrize("placement", ["-ngl all", "-ngl all --offload-optimizer"])
def test_bf16_with_8_bit_moments_learns_as_on_the_cpu(tmp_path, real_size, placement):
    line = f"finetune -m {TINY} -f {HARBOUR} -c 40 --steps 4 -lr 3e-4 --dtype bf16 -opt adamw8bit --json"
    line += " --matmul f32"
    results = [
        json.loads(invoke(f"{line} {x} -o {tmp_path / 'out.gguf'}").stdout) for x in ("-dev none", placement)
    ]
    expected, actual = (result["val_loss_before"] - result["val_loss_after"] for result in results)
    assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("optimizer", "placement"),
    [("adafactor", "-ngl all"), ("adafactor", "-ngl 1 --offload-optimizer"), ("adamw8bit", "-ngl all")],
)
def test_an_embedding_in_bands(tmp_path, real_size, very_small, monkeypatch, optimizer, placement):
    monkeypatch.setattr("nbllm.graph.updates.MOST_BAND_ROWS", 256)
    common = f"-p 'a gale blew' -val-split 0 --steps 1 -lr 1e-2 --recompute -opt {optimizer}"
    assert worst_disagreement(tmp_path, very_small, common, placement)[0] < 1e-3


@pytest.mark.parametrize("layers", ["2", "all"])
def test_lbfgs(tmp_path, real_size, very_small, layers):
    common = "-p 'a gale blew' -val-split 0 --steps 3 -opt lbfgs"
    assert worst_disagreement(tmp_path, very_small, common, f"-ngl {layers}")[0] < 1e-3


@pytest.mark.parametrize(("method", "exact_scores"), [("", True), ("--dtype bf16 --matmul bf16", False)])
def test_bf16_products_learn_as_float32_ones_do(tmp_path, cards, real_size, method, exact_scores):
    if not cards[0].has_tensor_cores:
        pytest.skip("needs compute capability 8.0")
    line = f"finetune -m {TINY} -f {HARBOUR} -c 40 --steps 3 -lr 3e-4 {method} --json"
    runs = [invoke(f"{line} {flags} -o {tmp_path / 'out.gguf'}") for flags in ("-dev none", "-ngl all")]
    expected, actual = (json.loads(each.stdout) for each in runs)
    before, after = (abs(actual[key] / expected[key] - 1) for key in ("val_loss_before", "val_loss_after"))
    assert 1e-6 < after < 0.01
    assert (before < 1e-6) == exact_scores
    assert f"bf16 products{' in training' * exact_scores})" in runs[1].stderr


def test_a_run_moves_between_card_and_cpu_at_a_checkpoint(tmp_path, real_size, very_small):
    line = f"finetune -m {very_small} -f {HARBOUR} -c 16 -val-split 0 -opt sgd --momentum 0.9 -lr 0.1"
    line += " --matmul f32"
    invoke(f"{line} --steps 6 -dev none -o {tmp_path / 'cpu.gguf'}")
    for flags in ("--steps 2 -ngl all", "--steps 4 -dev none", "--steps 6 -ngl 2"):
        invoke(f"{line} {flags} --checkpoint-every 9 --resume -o {tmp_path / 'moved.gguf'}")
    expected, actual = (weights_of(tmp_path / name) for name in ("cpu.gguf", "moved.gguf"))
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-5


def test_a_step_on_one_card_is_one_launch(tmp_path, cards, real_size, monkeypatch):
    waits, at_step, run = [], [], type(cards[0]).run
    monkeypatch.setattr(
        type(cards[0]), "run", lambda card, launches: (waits.append(len(launches)), run(card, launches))
    )
    settings = nbllm.FinetuneSettings(context=16, steps=2, val_split=0, gpu_layers="all")
    nbllm.finetune(
        TINY, HARBOUR, tmp_path / "out.gguf", settings, on_progress=lambda _: at_step.append(len(waits))
    )
    assert waits[at_step[0] : at_step[1]] == [1]


def test_one_launch_clips_and_one_steps_all_of_an_adapter(tmp_path, cards, real_size, monkeypatch):
    grids, capture = [], type(cards[0]).capture

    def note(card, commands):
        grids.extend((x.function.name, x.grid[1]) for x in commands if isinstance(x, Sweep))
        return capture(card, commands)

    monkeypatch.setattr(type(cards[0]), "capture", note)
    result = invoke(
        f"finetune -m {TINY} -f {HARBOUR} -c 16 --steps 1 --lora-rank 2 --json -o {tmp_path / 'a.gguf'}"
    )
    tensors = len(weights_of(json.loads(result.stdout)["output"]))
    assert {("dot", tensors), ("adamw", tensors), ("zero", tensors)} <= set(grids)


def test_a_diverging_run_stops(tmp_path, real_size):
    line = f"finetune -m {TINY} -f {HARBOUR} -c 16 -ngl all -lr 1e30 -o {tmp_path / 'out.gguf'}"
    assert "not finite" in invoke(line, code=1).stderr


def test_the_check_notices_a_wrong_kernel(cards, real_size, monkeypatch):
    from nbllm.backends.cuda.backend import KERNELS, CudaBackend

    right = KERNELS.implementations[ops.Activation]
    swapped = replace(right, bind=lambda node, y, gate, up: right.bind(node, y, up, gate))
    monkeypatch.setitem(KERNELS.implementations, ops.Activation, swapped)
    agrees = check_kernels(CudaBackend(cards[0]), cards[0].multiprocessors)
    assert [op for op in agrees if not agrees[op]] == ["Activation"]


def test_the_check_reaches_every_kernel(cards, real_size, monkeypatch):
    from nbllm.backends.cuda.compiler import kernel

    bound, bind = set(), type(cards[0]).bind
    monkeypatch.setattr(
        type(cards[0]), "bind", lambda card, each, *rest: bound.add(each.name) or bind(card, each, *rest)
    )
    assert all(json.loads(invoke("devices --check --json").stdout)["checks"]["CUDA0"].values())
    monkeypatch.setattr(cards[0], "allows_wgmma", False)
    assert all(json.loads(invoke("devices --check --json").stdout)["checks"]["CUDA0"].values())
    assert bound == {name for name, each in kernel.by_name.items() if each.runs_on(cards[0].capability)}


def test_indices_past_two_to_the_31(cards):
    from nbllm.backends.cuda.backend import CudaBackend
    from nbllm.dtypes import DType
    from nbllm.graph.graph import Node
    from nbllm.graph.tensor import Tensor
    from tests.backends.harness import Bench

    if cards[0].usable_memory < 5 * 2**30 or cards[0].model == "simulator":
        pytest.skip("needs a card with 5 GiB free")
    bench, table = Bench(CudaBackend(cards[0])), Tensor("table", (2**21 + 1, 1024), DType.BF16)
    bench.arrays[table] = bench.memory.view(bench.memory.allocate(table.nbytes), 0, table)
    y, rows = Tensor("y", (1, 1024)), Tensor("rows", (1,), DType.I32)
    bench.memory.write(bench.arrays[table][2**21 :], 0x3F80)
    bench.write(rows, [2**21])
    bench.backend.run([bench.bind(Node(ops.GetRows(), (y,), (table, rows)))])
    assert (bench.read(y) == 1).all()


@pytest.mark.parametrize("name", ZOO)
def test_every_architecture_trains_as_on_the_cpu(tmp_path, real_size, name):
    """In full on the card, and with LoRA on a quantized copy that lies partly there."""
    model, quantized = random_gguf(tmp_path / "model.gguf", name, width=32), tmp_path / "q8_0.gguf"
    nbllm.convert(model, quantized, nbllm.ConvertSettings(type="q8_0"))
    common = (
        f"-f {HARBOUR} -c 20 -val-split 0 --steps 1 -opt sgd -lr 0.5 --matmul f32 -o {tmp_path / 'out.gguf'}"
    )
    for base, placement in ((model, "-ngl all"), (quantized, "-ngl 2 --recompute")):
        results = []
        for flags in ("-dev none", placement):
            invoke(f"finetune -m {base} {common} {flags}")
            results.append(weights_of(tmp_path / "out.gguf"))
        expected, actual = results
        assert max(relative_error(actual[x], expected[x]) for x in expected) < 1e-5


@pytest.mark.parametrize(("name", "layers"), [("llama-experts", "all"), ("bloom", "2"), ("qwen35", "all")])
def test_shared_prefixes_and_short_batches_give_the_cpus_update(tmp_path, real_size, name, layers):
    """The recurrent model cannot share, and its last batch is short all the same."""
    model = random_gguf(tmp_path / "model.gguf", name, width=32)
    records = [{"prompt": f"Which number is this? {3**at}", "completion": str(at)} for at in range(9)]
    samples = json_lines(tmp_path / "samples.jsonl", records)
    common = f"-f {samples} -c 64 -b 320 -ub 192 -val-split 0 --steps 1 -opt sgd -lr 1 --matmul f32"
    updates, before = [], weights_of(model)
    for flags in ("-dev none --no-share-prefix", f"-ngl {layers}"):
        invoke(f"finetune -m {model} {common} {flags} -o {tmp_path / 'out.gguf'}")
        after = weights_of(tmp_path / "out.gguf")
        updates.append(np.concatenate([after[x] - before[x] for x in before], axis=None))
    assert relative_error(updates[1], updates[0]) < 1e-5


@pytest.mark.parametrize("layers", ["2", "all"])
def test_generation_and_its_cache_move_between_card_and_cpu(tmp_path, real_size, layers):
    line = f"generate -m {TINY} -p 'The keeper climbed the stairs' -n 6 --temp 0 --json"
    cache = f"--prompt-cache {tmp_path / 'cache'}"
    runs = ("-dev none", f"-ngl {layers} {cache}", f"-dev none {cache}", f"-ngl {layers} {cache}")
    expected, *others = (json.loads(invoke(f"{line} {flags}").stdout)["tokens"] for flags in runs)
    assert others == [expected] * 3


def test_a_comparison_is_the_cpus(real_size, wide_model, quantized_model):
    line = f"perplexity -m {wide_model} --compare {quantized_model} -f {HARBOUR} -c 16 --chunks 2 --json"
    expected, actual = (
        json.loads(invoke(f"{line} {x}").stdout)["comparisons"][0] for x in ("-dev none", "-ngl all")
    )
    assert actual["kl_divergence"] == pytest.approx(expected["kl_divergence"], rel=0.01)
    assert actual["perplexity_ratio"] == pytest.approx(expected["perplexity_ratio"], rel=1e-5)


def test_a_hundred_steps_on_tensor_cores_keep_within_a_hundredth_of_float32(tmp_path, cards):
    if cards[0].model in ("simulator", "emulator") or not cards[0].has_tensor_cores:
        pytest.skip("needs a real card with tensor cores")
    nbllm.init(model := tmp_path / "model.gguf", nbllm.InitSettings(preset="135m"))
    losses = []
    for matmul in ("f32", "bf16"):
        line = f"finetune -m {model} -f {LIGHTHOUSE} --steps 100 -val-split 0 -ngl all --matmul {matmul}"
        invoke(f"{line} --log {tmp_path / matmul} -o {tmp_path / 'out.gguf'}")
        losses.append(np.array(logged(tmp_path / matmul, "loss")))
    worst = abs(losses[1] / losses[0] - 1).max()
    print(f"Losses fell from {losses[0][0]:.3f} to {losses[0][-1]:.3f}, and differed by at most {worst:.3%}.")
    assert losses[0][-1] < losses[0][0] - 1
    assert 0 < worst < 0.01


def test_a_driver_older_than_the_packages_is_named_as_the_cause(real_size, monkeypatch):
    from nbllm.backends.cuda.driver.real_card import count_cards, driver

    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: [driver.CUresult.CUDA_SUCCESS, 11080])
    with pytest.raises(NbllmError, match=r"driver is for CUDA 11, .* update the driver"):
        count_cards()


def test_a_driver_that_refuses_a_graph_gets_single_launches(tmp_path, real_size, very_small, monkeypatch):
    from nbllm.backends.cuda.driver.real_card import driver

    monkeypatch.setattr(driver, "cuGraphInstantiate", lambda *_: [driver.CUresult.CUDA_ERROR_NOT_SUPPORTED])
    worst, notices = worst_disagreement(
        tmp_path, very_small, "-p 'a gale' -val-split 0 -opt sgd -lr 0.1", "-ngl 2"
    )
    assert worst < 1e-3
    assert notices.count("launched one by one") == 1


@pytest.mark.parametrize(("layers", "more"), [("all", {"lora_rank": 2}), (1, {"beta": 0.5})])
def test_rollouts_on_the_card_give_the_cpus_update(real_size, very_small, tmp_path, layers, more):
    def mean_token(completion_ids, **_):
        return [float(np.mean(ids)) for ids in completion_ids]

    rows, results = [{"prompt": "A gale"}, {"prompt": "The keeper"}], []
    common = {"reward": mean_token, "generations": 3, "max_tokens": 3, "steps": 2, "val_split": 0}
    common |= {"optimizer": "sgd", "learning_rate": 0.1, "matmul": "f32", "log": tmp_path / "log"}
    for placement in ({"devices": ()}, {"gpu_layers": layers}):
        settings = nbllm.FinetuneSettings(**common, **placement, **more)
        output = nbllm.finetune(very_small, rows, tmp_path / "out.gguf", settings).output
        results.append((logged(tmp_path / "log", "reward"), weights_of(output)))
    (expected_rewards, expected), (rewards, actual) = results
    assert rewards == expected_rewards
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-4
