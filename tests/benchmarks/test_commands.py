"""Each command from start to end, beside its peer: pytest -s tests/benchmarks/test_commands.py

Put a llama.cpp that is built for this processor first on the PATH.
`finetune` and `quantize` are timed in test_whole_job.py and test_quantizing.py.
"""

import statistics
import sys

import pytest

import nbllm
from nbllm.backends.cpu.gemm.micro_kernels import outruns_float32
from tests.benchmarks.models import MODELS, model_in, timed
from tests.benchmarks.test_answers import banking
from tests.benchmarks.turns import alternate
from tests.evaluation import tasks
from tests.peers.tools import llama_program
from tests.support import NBLLM, ROOT, json_lines, public_data, run

#: The model's size, and the rounds.
SIZES = {"small": ("135M", 3), "large": ("1.7B", 1)}
#: Our command, and the peer's.
COMMANDS = {
    "tokenize": ("tokenize -m {q4} -f {long}", "llama-tokenize -m {q4} -f {long} --log-disable"),
    "generate": (
        "generate -m {q4} -p Once -n 128 --temp 0 --ignore-eos",
        "llama-completion -m {q4} -p Once -n 128 --temp 0 --ignore-eos -no-cnv -c 512 -fa on -t {threads}",
    ),
    "perplexity": (
        "perplexity -m {q4} -f 10kB.txt -c 512 --chunks 4",
        "llama-perplexity -m {q4} -f 10kB.txt -c 512 --chunks 4 --no-warmup -t {threads}",
    ),
    "hellaswag": (
        "perplexity -m {q4} -f {tasks} --hellaswag",
        "llama-perplexity -m {q4} -f {tasks} --hellaswag --no-warmup -t {threads}",
    ),
    "convert": (
        "convert -m {f16} --type q4_k_m -o out.gguf",
        "llama-quantize {f16} out.gguf q4_k_m {threads}",
    ),
    "merge": (
        "merge -m {f16} --lora {adapter} --type f16 -o out.gguf",
        "llama-export-lora -m {f16} --lora {adapter} -o out.gguf -t {threads}",
    ),
    "evaluate": ("evaluate -m {q4} -f {rows} -n 12", "pytorch_answers {source} {rows} 12 {precision}"),
}


@pytest.fixture(scope="module", params=SIZES)
def inputs(request, folder):
    size, rounds = SIZES[request.param]
    q4, f16 = (model_in(folder, f"smol-{size}-{file_type}") for file_type in ("q4_k_m", "f16"))
    settings = nbllm.FinetuneSettings(context=64, steps=1, val_split=0, replay=0, general_check=False)
    return {
        "rounds": rounds,
        "q4": q4,
        "f16": f16,
        "source": MODELS[q4.stem][0],
        "adapter": nbllm.finetune(q4, folder / "10kB.txt", folder / "adapter.gguf", settings).output,
        "long": folder / "10kB.txt" if request.param == "small" else public_data("wiki.test.raw"),
        "tasks": tasks.hellaswag(folder / "tasks.txt", 20),
        "rows": json_lines(folder / "rows.jsonl", banking("test", 1)),
        "threads": nbllm.devices().cpu["threads"],
        "precision": "bfloat16" if outruns_float32("bf16") else "float32",
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_beside_its_peer(benchmark, folder, inputs, name):
    ours, (peer, *flags) = (line.format(**inputs).split() for line in COMMANDS[name])

    def seconds(*line, cwd=folder):
        (folder / "out.gguf").unlink(missing_ok=True)
        return timed(run, *line, cwd=cwd, errors="replace")[1]  # a token may be half a character

    def theirs():
        if peer.startswith("llama"):
            return seconds(llama_program(peer), *flags)
        return seconds(sys.executable, "-m", f"tests.benchmarks.{peer}", *flags, cwd=ROOT)

    times = alternate(benchmark, {"nbllm": lambda: seconds(*NBLLM, *ours), peer: theirs}, inputs["rounds"])
    own, other = map(statistics.median, times.values())
    print(f"\n{name} of {inputs['q4'].stem}: {own:.2f} s, and {peer} {other:.2f} s; {other / own:.2f}×")
    assert len(times[peer]) == inputs["rounds"]
