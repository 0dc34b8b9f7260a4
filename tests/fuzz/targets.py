"""Each target prepares sound files in the current folder, and gives a function that runs one damaged case."""

import gzip
import importlib.util
import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import nbllm
from tests.datasets.test_files import FILES, RECORDS
from tests.datasets.test_sources import docx, paragraph, pdf
from tests.evaluation import tasks
from tests.fuzz.mutation import damage_gguf, damage_snapshot, damaged_bytes, damaged_value
from tests.models.zoo import ZOO, random_gguf
from tests.support import HARBOUR, ROOT, SMALL, TINY, chat, json_lines, legacy_imatrix

ON_CPU = {"devices": (), "threads": 1, "max_memory": 2**30}
TUNE = nbllm.FinetuneSettings(context=12, steps=1, val_split=0, **ON_CPU)
SCORE = nbllm.PerplexitySettings(context=12, chunks=2, **ON_CPU)
WRITE = nbllm.GenerateSettings(max_tokens=2, **ON_CPU)
TEXT, MODEL, CASE, OUT = map(Path, ("text.txt", "model.gguf", "case", "out.gguf"))


def _basics():
    TEXT.write_bytes(HARBOUR.read_bytes()[:150])
    nbllm.init(MODEL, nbllm.InitSettings(**SMALL | {"width": 32, "feed_forward": 32}))


def models():
    _basics()
    sound = [random_gguf(Path(name), name, width=32) for name in ZOO if "baichuan" not in name] + [TINY]
    jobs = [
        lambda: nbllm.finetune(CASE, TEXT, OUT, TUNE),
        lambda: nbllm.finetune(CASE, TEXT, OUT, replace(TUNE, lora_rank=2)),
        lambda: nbllm.perplexity(CASE, TEXT, SCORE),
        lambda: nbllm.generate(CASE, "A gale", WRITE),
        lambda: nbllm.convert(CASE, OUT, nbllm.ConvertSettings(type="q8_0")),
    ]

    def case(random):
        damage_gguf(random, random.choice(sound), CASE)
        random.choice(jobs)()

    return case


def adapters():
    _basics()
    bases = [
        MODEL,
        *(random_gguf(Path(name), name, width=32) for name in ("llama-experts", "qwen35", "gpt2")),
    ]
    for base in bases:
        nbllm.finetune(base, TEXT, f"{base}.lora", replace(TUNE, lora_rank=2))
    jobs = [
        lambda base: nbllm.finetune(base, TEXT, OUT, replace(TUNE, lora=CASE)),
        lambda base: nbllm.perplexity(base, TEXT, replace(SCORE, compare=CASE)),
        lambda base: nbllm.generate(base, "A gale", replace(WRITE, lora=CASE)),
        lambda base: nbllm.merge(base, CASE, OUT),
    ]

    def case(random):
        base = random.choice(bases)
        damage_gguf(random, Path(f"{base}.lora"), CASE)
        random.choice(jobs)(base)

    return case


def importance_matrices():
    _basics()
    nbllm.quantize(MODEL, TEXT, OUT, nbllm.QuantizeSettings(type="q4_0", save_imatrix="sound", threads=1))
    old = legacy_imatrix(Path("old"), {"blk.0.ffn_up.weight": np.arange(32)}).read_bytes()

    def case(random):
        if random.random() < 0.5:
            damage_gguf(random, Path("sound"), CASE)
        else:
            CASE.write_bytes(damaged_bytes(random, old))
        nbllm.quantize(MODEL, None, OUT, nbllm.QuantizeSettings(type="q4_0", imatrix=CASE, threads=1))

    return case


def checkpoints():
    _basics()
    common = replace(TUNE, steps=2, val_split=0.4, checkpoint_every=9, resume=True, log="log")
    pairs = [{"prompt": f"{at}?", "chosen": "So.", "rejected": "No."} for at in range(5)]
    runs = [
        (TEXT, replace(common, keep_best=True, eval_every=1, watch_file=TEXT, learning_rate=1e-3)),
        (TEXT, replace(common, optimizer="adamw8bit", dtype="bf16", learning_rate=1e-3)),
        (TEXT, replace(common, optimizer="lbfgs", lbfgs_history=2)),
        (pairs, replace(common, objective="kto", batch_samples=2, learning_rate=1e-3)),
    ]
    for number, (data, settings) in enumerate(runs):
        nbllm.finetune(MODEL, data, OUT, replace(settings, checkpoint_dir=str(number)))

    def case(random):
        folder, number = Path(f"{OUT}.checkpoints"), random.randrange(len(runs))
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(str(number), folder)
        name = random.choice([*sorted(x.name for x in folder.iterdir()), *["latest.checkpoint"] * 5])
        damage_snapshot(random, Path(str(number), name), folder / name, "checkpoint")
        data, settings = runs[number]
        nbllm.finetune(MODEL, data, OUT, replace(settings, steps=random.choice([2, 3])))

    return case


def caches():
    """Logits files, prompt caches and the token cache."""
    _basics()
    nbllm.perplexity(MODEL, TEXT, replace(SCORE, kl_divergence_base="logits"))
    writers = [MODEL, random_gguf(Path("qwen35"), "qwen35", width=32)]
    for model in writers:
        nbllm.generate(model, "A gale blew", replace(WRITE, prompt_cache=f"{model}.cache"))

    def logits(random):
        CASE.write_bytes(damaged_bytes(random, Path("logits").read_bytes(), random.choice([20, 130])))
        nbllm.perplexity(MODEL, None, replace(SCORE, kl_divergence_base=CASE, kl_divergence=True))

    def prompt(random):
        model = random.choice(writers)
        damage_snapshot(random, Path(f"{model}.cache"), CASE, "prompt_cache")
        nbllm.generate(model, "A gale blew in", replace(WRITE, prompt_cache=CASE))

    def tokens(random):
        with (
            mock.patch("nbllm.datasets.pack.corpus.LARGE_BYTES", 0),
            mock.patch("nbllm.datasets.pack.corpus._cache_folder", Path),
        ):
            expected = nbllm.perplexity(MODEL, TEXT, SCORE).perplexity
            (cached,) = Path().glob("*.tokens")
            cached.write_bytes(damaged_bytes(random, cached.read_bytes()))
            assert nbllm.perplexity(MODEL, TEXT, SCORE).perplexity == expected

    return lambda random: random.choice([logits, logits, prompt, prompt, tokens])(random)


def teacher_caches():
    """A teacher's states, and the rounding that a stopped `merge --steps` of an earlier release has left."""
    _basics()
    release = ROOT / "tests/releases/1e11b34"
    settings = nbllm.FinetuneSettings(
        teacher=MODEL, context=16, val_split=0.4, steps=2, threads=1, devices=()
    )
    nbllm.finetune(MODEL, TEXT, OUT, replace(settings, checkpoint_dir="sound"))

    folder = Path(f"{OUT}.checkpoints")

    def rounding(random):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(sound := release / "merge-steps.gguf.checkpoints", folder)
        damage_snapshot(random, sound / "rounded.cache", folder / "rounded.cache", "rounding_cache")
        resuming = nbllm.MergeSettings(context=32, type="q4_0", resume=True, threads=1, devices=())
        with mock.patch("nbllm.quantizing.calibration._prompts", lambda *_: []):  # general text is slow
            nbllm.merge(
                release / "q8_0.gguf", release / "lora.gguf", OUT, resuming, text=release / "text.txt"
            )

    def teacher(random):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree("sound", folder)
        (sound,) = Path("sound").glob("teacher-*")
        damage_snapshot(random, sound, folder / sound.name, "teacher_cache")
        nbllm.finetune(MODEL, TEXT, OUT, settings)

    return lambda random: random.choice([rounding, teacher])(random)


def data_sets():
    _basics()
    sound = {name: x.encode() if isinstance(x, str) else x for name, x in FILES.items()}
    sound |= {"text.txt": TEXT.read_bytes(), "lines.jsonl.gz": gzip.compress(sound["lines.json"], mtime=0)}
    if importlib.util.find_spec("pyarrow"):
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), CASE)
        sound["table.parquet"] = CASE.read_bytes()
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}], "weight": 1}
    records = [*RECORDS, {"messages": [*chat("A?"), call], "tools": [{"name": "f"}]}, {"text": "A gale"}]
    records += [
        {"messages": chat([{"type": "text", "text": "A?"}], "B")},
        {"prompt": chat("A?"), "completion": "B"},
    ]
    choices = [(tasks.hellaswag, "hellaswag"), (tasks.winogrande, "winogrande")]
    choices += [(tasks.as_json_lines, "multiple-choice"), (tasks.as_binary, "multiple-choice")]

    def data(random):
        if random.random() < 0.4:
            path = json_lines(Path("case.jsonl"), [damaged_value(random, random.choice(records))] * 2)
        else:
            name = random.choice(sorted(sound))
            (path := Path(f"case-{name}")).write_bytes(damaged_bytes(random, sound[name]))
        template = "chatml" if random.random() < 0.3 else None  # which starts a process
        nbllm.finetune(MODEL, path, OUT, replace(TUNE, context=64, chat_template=template))

    def choice(random):
        write, kind = random.choice(choices)
        CASE.write_bytes(damaged_bytes(random, write(CASE, 2).read_bytes()))
        if write is tasks.as_json_lines and random.random() < 0.5:
            json_lines(CASE, [damaged_value(random, json.loads(write(CASE, 1).read_text()))])
        nbllm.choice_accuracy(MODEL, CASE, nbllm.ChoiceSettings(kind=kind, **ON_CPU))

    return lambda random: random.choice([data, data, choice])(random)


def documents():
    _basics()
    table = f"<w:tbl><w:tr><w:tc>{paragraph('Elm')}</w:tc></w:tr></w:tbl>"
    body = paragraph("A gale blew in from the north.") + table
    html = (
        b"<!doctype html><ol start=3><li>A <b>gale</b></ol><table><tr><td>Elm<img src=a></table><pre>x</pre>"
    )
    sound = {"case.pdf": pdf("A gale blew.", "", "Low tide."), "case.docx": docx(body), "case.html": html}

    def case(random):
        path = Path(random.choice(sorted(sound)))
        # Damage to the archive mostly fails its checksum, and so never reaches the markup.
        if path.suffix == ".docx" and random.random() < 0.7:
            path.write_bytes(docx(damaged_bytes(random, body.encode()).decode(errors="replace")))
        else:
            path.write_bytes(damaged_bytes(random, sound[path.name]))
        nbllm.tokenize(MODEL, path)

    return case


_READERS = models, adapters, importance_matrices, checkpoints, caches, teacher_caches, data_sets, documents
TARGETS = {each.__name__: each for each in _READERS}
