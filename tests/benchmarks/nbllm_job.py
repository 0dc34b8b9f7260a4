"""A job that takes turns. Arguments: finetune or perplexity; the model; the text; the settings as JSON."""

import json
import os
import sys

import nbllm
from tests.benchmarks.turns import end_step


def on_progress(progress):
    if progress.phase in ("train", "score"):
        end_step()


job, model, text, settings = *sys.argv[1:4], json.loads(sys.argv[4]) | {"gpu_layers": 0}
if job == "finetune":
    settings = nbllm.FinetuneSettings(steps=1000, val_split=0, **settings)
    nbllm.finetune(model, text, f"{model}.{os.getpid()}.gguf", settings, on_progress=on_progress)
else:
    nbllm.perplexity(model, text, nbllm.PerplexitySettings(**settings), on_progress=on_progress)
