"""What a merged file keeps of its adapter: pytest -s tests/benchmarks/test_merging.py"""

import pytest

import nbllm
from tests.benchmarks.models import command, model_in, timed
from tests.benchmarks.test_answers import banking
from tests.benchmarks.test_whole_job import files_of
from tests.support import ROOT, json_lines, public_data, size_without_history


def divergence(folder, model, flags):
    line = f"-f general.txt --chunks 4 --ppl-stride 512 {flags}"
    return command(folder, "perplexity", model, line)["comparisons"][0]["kl_divergence"]


@pytest.mark.parametrize("file_type", ["q4_k_m", "q4_0"])
@pytest.mark.parametrize("size", ["135M", "360M", "1.7B"])
def test_banking77_in_a_file_of_the_bases_size(folder, size, file_type):
    base = f"smol-{size}-{file_type}"
    adapter = "adapter.gguf"
    train, test = files_of("banking77", folder)
    tuned = command(
        folder, "finetune", base, f"-f {train} --val-file {test} -o {adapter} --merged merged.gguf"
    )

    json_lines(folder / "all.jsonl", banking("test"))
    flags = f"--lora {adapter} --compare merged.gguf -f all.jsonl --matmul int8"
    answers = command(folder, "evaluate", base, flags)
    (compared,) = answers["comparisons"]
    (folder / "general.txt").write_text(public_data("wiki.test.raw").read_text()[600_000:620_000])
    added = divergence(folder, base, f"--lora {adapter} --compare merged.gguf")
    bases_own = divergence(folder, f"smol-{size}-f16", f"--compare {model_in(folder, base)}")
    print(
        f"\n{base} by {tuned['merged_rounding']}: "
        f"{compared['score']:.1%} right against {answers['score']:.1%} "
        f"{compared['difference_interval']}; KL {added:.4f} against {bases_own:.4f}"
    )
    size_bytes = size_without_history(folder / "merged.gguf")
    assert size_bytes == pytest.approx(model_in(folder, base).stat().st_size, abs=1024)
    assert compared["difference"] >= -0.01
    assert added <= bases_own / 3


def test_an_8b_job_in_7_gib(tmp_path):
    model = tmp_path / "8b.gguf"
    nbllm.init(model, nbllm.InitSettings(preset="9b", layers=32, type="q4_k_m"))
    (tmp_path / "text.txt").write_bytes((ROOT / "data/lighthouse.txt").read_bytes()[:6000])
    flags = "-f text.txt --steps 4 --max-memory 7G -o adapter.gguf --merged merged.gguf"
    estimate = command(tmp_path, "finetune", "8b", f"{flags} --dry-run")["estimated_seconds"]
    result, seconds = timed(command, tmp_path, "finetune", "8b", flags)
    print(f"\n{seconds:.0f} s, of {estimate:.0f} estimated, in {result['peak_memory_mib']:,.0f} MiB")
    for path in model, tmp_path / "merged.gguf":
        path.unlink()
    assert result["peak_memory_mib"] <= 7 * 1024
    assert estimate == pytest.approx(seconds, rel=0.25)
