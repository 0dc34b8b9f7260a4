"""The outside references. Each skips, with the reason, where it is not installed."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
import urllib.request

import numpy as np
import pytest

import nbllm
from tests.support import HARBOUR, run

#: Skips before a test has done its own side's work.
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-tokenize"), reason="llama.cpp is not on the PATH"
)


def import_peer(name):
    return pytest.importorskip(name, reason=f"{name} is not installed: pip install '.[peers]'")


def llama_program(name):
    return shutil.which(name) or pytest.skip(f"llama.cpp's {name} is not on the PATH")


def llama_output(ending, *flags, fails=False):
    """llama-perplexity's. Its log is written by a thread, and can lose its last lines as the program ends."""
    command = [llama_program("llama-perplexity"), "-ctk", "f32", "-ctv", "f32", "-fa", "off", *flags]
    for _ in range(10):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if ending in done.stdout + done.stderr or bool(done.returncode) != fails:
            break
    assert ending in done.stdout + done.stderr, done.stderr[-3000:]
    assert done.returncode or not fails
    return done.stdout + done.stderr


def llama_perplexity(model, text, context, *flags):
    """The running perplexity after each chunk, and the final standard error."""
    output = llama_output("Final estimate", "-m", model, "-f", text, "-c", context, *flags)
    final = re.search(r"Final estimate: PPL = [\d.]+ \+/- ([\d.]+)", output)
    return [float(value) for value in re.findall(r"\[\d+\]([\d.]+),", output)], float(final[1])


def llama_tokenize(model, text, *flags):
    flags = ["--ids", "--no-bos", "--no-escape", "--log-disable", *flags]
    return json.loads(run(llama_program("llama-tokenize"), "-m", model, "-f", text, *flags))


def our_perplexity(model, lora, context):
    settings = nbllm.PerplexitySettings(context=context, chunks=4, lora=lora)
    return np.array([nbllm.perplexity(model, HARBOUR, settings).perplexity])


def llama_agrees(base, context, perplexity=our_perplexity):
    """On the model, a fully tuned copy and an adapter. Gives the worst relative difference in perplexity.

    `perplexity` gives ours after the last chunk, or after each.
    """
    common = {"context": 32, "steps": 5, "val_split": 0, "shuffle": False}
    tuned, adapter = base.with_name("tuned.gguf"), base.with_name("adapter.gguf")
    nbllm.finetune(base, HARBOUR, tuned, nbllm.FinetuneSettings(**common, learning_rate=1e-3))
    nbllm.finetune(base, HARBOUR, adapter, nbllm.FinetuneSettings(**common, learning_rate=1e-2, lora_rank=4))
    ours, differences = [], []
    for model, lora in ((base, []), (tuned, []), (base, [adapter])):
        ours.append(perplexity(model, lora, context))
        theirs = llama_perplexity(
            model, HARBOUR, context, "--chunks", 4, *(["--lora", *lora] if lora else [])
        )
        differences.append(abs(theirs[0][-len(ours[-1]) :] / ours[-1] - 1).max())
    assert max(differences) < 1e-3, differences
    assert all(abs(each / ours[0] - 1).max() > 0.01 for each in ours[1:]), (
        "the tuning is too slight to be seen"
    )
    return float(max(differences))


@contextlib.contextmanager
def llama_server(*flags):
    """Gives a function that asks it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(what="v1/chat/completions", **request):
        with direct.open(f"http://127.0.0.1:{port}/{what}", json.dumps(request).encode()) as answer:
            result = json.load(answer)
        return result["choices"][0] if "choices" in result else result

    command = [llama_program("llama-server"), "--port", port, "-c", 512, "--jinja", *flags]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while True:
                assert process.poll() is None
                with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.05)
            yield ask
        finally:
            process.terminate()
