"""Every flag changes what a command prints or writes, and does the same from a --config file."""

import json
import re
import shlex
import shutil
from pathlib import Path

import click
import pytest

from nbllm_cli.main import main
from tests.evaluation import tasks
from tests.support import HARBOUR, TINY, chat, json_lines, random_adapter

TUNE, SCORE = (
    "finetune -m model.gguf -f text.txt -c 32 --steps 3",
    "perplexity -m model.gguf -f text.txt -c 32",
)
PLAN, WRITE = f"{TUNE} --dry-run --assume-gpu 1G", "generate -m model.gguf -p 'a\\tb <|endoftext|>' -n 9"
GREEDY = f"generate -m '{TINY}' -p 'The king' -n 40 --temp 0"
LBFGS = "finetune -m model.gguf -p 'a gale blew in' -val-split 0 --steps 4 -opt lbfgs"
PAIRS = "finetune -m model.gguf -f pairs.jsonl -val-split 0 --steps 2"
CHATS = "tokenize -m model.gguf -f chat.jsonl --chat-template chatml"
TEMPLATE = "{{ x }}{% for turn in messages %}{{ turn.content }}{% endfor %}"
#: Command lines, each with flags to add one at a time. A flag that several commands share is tried on one.
EFFECTS = {
    TUNE: "-m other.gguf, -f chat.jsonl --data-format text, -c 31, -b 64, --stride 16, --steps 2, -t 7, "
    "--no-shuffle, -s 1, -val-split 0.2, --val-file held.txt, --watch-file text.txt, -opt sgd, -lr 1e-4, "
    "--mix text.txt:0.5, "
    "-wd 0.5, --out-type bf16, --dtype bf16, --schedule cosine, --warmup 5, --grad-clip 0.1, "
    "--last-layers 1, --train attn_q, --freeze norm, --lora-rank 2, --lora-alpha 2, --lora-targets attn_q, "
    "--lora adapter.gguf, -o x.gguf, --modelfile Modelfile, --log log, --checkpoint-dir saved, "
    "--checkpoint-every 2, --resume, --eval-every 1, --json, --profile, --dry-run, --max-memory 1M, "
    "--config config.toml, --teacher other.gguf",
    f"{TUNE} --teacher other.gguf": "--distill-temp 2, --distill-weight 0.5",
    PAIRS: "--objective orpo, --beta 0.5, --batch-samples 1",
    f"{PAIRS} -n 2 --reward regex:[a-z]": "--generations 3, --reward regex:[0-9A-Z]",
    "finetune -m model.gguf -f text.txt -c 128": "-epochs 1, -lr-min 1e-6",
    "finetune -m model.gguf -f text.txt -c 128 -lr-min 1e-6": "-decay-epochs 1",
    f"{TUNE} -lr 1 --eval-every 1": "--keep-best, --patience 1",
    f"{TUNE} -opt sgd": "--momentum 0.5",
    "finetune -m q8_0.gguf -p 'a gale' -val-split 0": "--full, --matmul int8",
    f"{PLAN} -b 64": "-ub 32, --recompute, -ngl 1, -dev none, -ot ffn=CPU, --offload-optimizer",
    f"{PLAN} -c 500": "--assume-gpu 2M",
    LBFGS: "--lbfgs-history 1, --lbfgs-armijo 0.8, --lbfgs-wolfe 0.01, --lbfgs-tolerance 9",
    f"{LBFGS} --lbfgs-wolfe 0.01": "--line-search armijo",
    SCORE: "--override-kv llama.rope.freq_base=float:9, --ignore-key llama.absent, "
    "--lora adapter.gguf, --lora-scaled adapter.gguf:2, --chunks 2, --ppl-stride 8, --max-ppl 2, "
    "--compare other.gguf, --kl-divergence-base logits, --token-losses tokens, --report page.html",
    f"{SCORE} --compare other.gguf": "--max-ppl-ratio 0.5, --max-kl 0",
    f"{SCORE} --kl-divergence-base base.logits": "--kl-divergence",
    **{
        f"perplexity -m model.gguf -f {kind}{flag}": f"--{kind}-tasks 2" if flag else f"--{kind}"
        for kind in ("hellaswag", "winogrande", "multiple-choice")
        for flag in ("", f" --{kind}")
    },
    "tokenize -m model.gguf -p 'a\\tb <|endoftext|>'": "-p c, -e, --parse-special, -bf text.txt",
    "tokenize -m model.gguf -f latin.txt --encoding cp1252": "--encoding mac-roman",
    CHATS: "--train-on-prompts, --data-format text, --data-kind completion, --field messages=other",
    CHATS.replace("chat.", "bad."): "--skip-invalid",
    f"{CHATS} --chat-template {shlex.quote(TEMPLATE)}": "--chat-template chatml, "
    """--chat-template-kwargs '{"x":1}'""",
    WRITE: "-p c, -n 3, -c 9, -s 1, --temp 0, --top-k 2, --top-p 0.1, --min-p 0.99, --no-parse-special, "
    "--prompt-cache cache",
    f"{WRITE} --chat-template chatml": "-sys brief",
    "generate -m chat.gguf -p a -n 5": "--chat",
    "generate -m model.gguf -n 3 --encoding cp1252": "-f latin.txt",
    GREEDY: "-r e, --repeat-penalty 2, --presence-penalty 9, --frequency-penalty 9",
    f"{GREEDY} --repeat-penalty 2": "--repeat-last-n 1",
    "convert -m model.gguf -o x": "-o y, --type bf16, --to hf, --lora adapter.gguf",
    "merge -m model.gguf --lora adapter.gguf -o x": "-o y, --type bf16",
    "finetune -m q8_0.gguf -p 'a gale' -val-split 0 --steps 1": "--merged one.gguf",
    "quantize -m wide.gguf -f text.txt -o x": "--save-imatrix new, --imatrix imatrix",
    "init -o x --layers 1 --vocab-size 300": "--preset 135m, -f text.txt, -s 1, --width 64, "
    "--feed-forward 8, --layers 2, --heads 2, --kv-heads 1, --vocab-size 301, -c 9, --untied, --type bf16",
}
#: These need a hub, Ollama's store, a model that stops, a clock, a browser, an extra or samples that begin
#: alike. Each has its test there.
ELSEWHERE = {
    "-hf": "formats/test_hub.py",
    "--offline": "formats/test_hub.py",
    "--text-only": "formats/test_ollama.py",
    "--ignore-eos": "inference/test_generate.py",
    "--max-time": "training/test_resuming.py",
    "--report-prompt": "reports/test_pages.py",
    "--check": "cli/test_placement.py",
    "--replay": "training/test_rates.py",
    "--general-check": "evaluation/test_answers.py",
    "--answers": "evaluation/test_answers.py",
    "--min-score": "evaluation/test_answers.py",
    "--rescore": "evaluation/test_checks.py",
    "--prompts": "evaluation/test_answers.py",
    "--questions": "methods/test_facts.py",
    "--suspects": "training/test_rounds.py",
    "--tensorboard": "training/test_tensorboard.py",
    "--no-share-prefix": "cuda/test_training.py",
    "--help-all": "cli/test_terminal.py",
}
CASES = [(line, flags) for line, listed in EFFECTS.items() for flags in listed.split(", ")]


@pytest.fixture(scope="module")
def files(tmp_path_factory, small_model, short_text, chat_model, wide_model):
    import nbllm

    folder = tmp_path_factory.mktemp("flags")
    shutil.copy(chat_model, folder / "chat.gguf")
    nbllm.convert(small_model, folder / "other.gguf", nbllm.ConvertSettings(type="bf16"))
    nbllm.convert(wide_model, folder / "q8_0.gguf", nbllm.ConvertSettings(type="q8_0"))
    shutil.copy(TINY, folder / "wide.gguf")
    nbllm.quantize(TINY, HARBOUR, folder / "other", nbllm.QuantizeSettings(save_imatrix=folder / "imatrix"))
    nbllm.perplexity(
        small_model,
        short_text,
        nbllm.PerplexitySettings(context=32, kl_divergence_base=folder / "base.logits"),
    )
    random_adapter(folder / "adapter.gguf", small_model, ["blk.0.attn_v.weight"])
    (folder / "latin.txt").write_bytes("déjà vu".encode("cp1252"))
    (folder / "held.txt").write_text("Some other text.")
    (folder / "config.toml").write_text("lr = 0.1")
    record = {"messages": chat("A?", "B"), "other": chat("C?", "D"), "prompt": "E?", "completion": "F"}
    json_lines(folder / "chat.jsonl", [record])
    json_lines(folder / "pairs.jsonl", [{"prompt": x, "chosen": "So.", "rejected": "No."} for x in "ABC"])
    json_lines(folder / "bad.jsonl", [record, {"messages": 1}])
    for kind, write in (
        ("hellaswag", tasks.hellaswag),
        ("winogrande", tasks.winogrande),
        ("multiple-choice", tasks.as_json_lines),
    ):
        write(folder / kind, 3)
    return folder


def untimed(path):
    content = path.read_bytes() if path.is_file() else b""
    return re.sub(rb"[\d,]+ tokens/s", b"", content) if b"tokens/s" in content else content


@pytest.fixture
def outcome(nbllm, files, tmp_path, monkeypatch):
    """All that a command leaves behind, but for its figures of time and memory."""

    def run(line):
        folder = shutil.copytree(files, tmp_path / f"run-{len(list(tmp_path.iterdir()))}")
        for name in ("model.gguf", "text.txt"):
            shutil.copy(tmp_path / name, folder)
        monkeypatch.chdir(folder)
        result = nbllm(line, code=None)
        said = re.sub(r"[\d.,]+ (tokens/s|MiB in all)|\d:\d\d:\d\d|run-\d+", "", result.output)
        said = re.sub(r"Compiling kernels.*\n", "", said)  # which only the first run on a machine says
        return result.exit_code, said, {x.name: untimed(x) for x in Path().iterdir() if x.suffix != ".toml"}

    return run


PLAIN = {}


@pytest.mark.parametrize(
    ("line", "flags"), CASES, ids=[f"{line.split()[0]} {flags}" for line, flags in CASES]
)
def test_a_flag_has_an_effect(outcome, line, flags):
    if line not in PLAIN:
        PLAIN[line] = outcome(line)
        assert outcome(line) == PLAIN[line]
    changed = outcome(f"{line} {flags}")
    assert changed != PLAIN[line]
    assert changed[0] == (
        1 if flags == "--max-memory 1M" else 3 if re.match("--max-(ppl|kl)", flags) else 0
    ), changed[1]


def test_no_flag_is_left_out():
    tried = {shlex.split(flags)[0] for _, flags in CASES} | ELSEWHERE.keys()
    parameters = (each for command in main.commands.values() for each in command.params)
    options = (each for each in parameters if isinstance(each, click.Option) and not each.hidden)
    assert [x.opts for x in options if tried.isdisjoint(x.opts + x.secondary_opts)] == []
    for flag, module in ELSEWHERE.items():
        assert re.search(
            flag.removeprefix("--").replace("-", "[-_]"),
            (Path(__file__).parent.parent / module).read_text("utf-8"),
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_means_what_its_flags_mean(outcome, tmp_path, encoding):
    config = """
        model = "model.gguf"
        file = ["chat.jsonl", 'chat.jsonl']
        ctx_size = 64
        chat-template = "chatml"
        chat-template-kwargs = { x = 1 }
        field.messages = "other"
        data-kind = "messages"
        json = false
        [finetune]
        c = 96
        lr = 1e-3
        steps = 9
        shuffle = false
        no-recompute = true
        freeze = "norm"
        [perplexity]
        chunks = 2
    """
    (tmp_path / "run.toml").write_text(config, encoding, newline="\r\n")
    flags = "-m model.gguf -f chat.jsonl -f chat.jsonl -c 96 --chat-template chatml --field messages=other "
    flags += "--data-kind messages "
    flags += f"--chat-template-kwargs '{json.dumps({'x': 1})}' -lr 1e-3 --no-shuffle --no-recompute"
    expected = outcome(f"finetune {flags} --steps 2 --freeze attn")
    assert expected[0] == 0
    assert outcome("finetune --steps 2 --config ../run.toml --freeze attn") == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            "learning_rat = 1",
            "has the key learning_rat, and finetune has no such flag. Did you mean learning-rate?",
        ),
        ("[training]\nlr = 1", "has the key training"),
        ("config = 'run.toml'", "has the key config"),
        ("lr = 1\nlearning-rate = 2", "both lr and learning-rate"),
        ("resume = 'yes'", "resume in run.toml must be true or false"),
        ("lr = [1, 2]", "takes one value"),
        ("lr = true", "must be a text or a number"),
        ("lr = -1", "Invalid value for '-lr'"),
        ('log = "C:\\data"', "Put a Windows path in single quotes"),
        ("lr: 1", "not valid TOML"),
        (None, "Cannot read run.toml"),
    ],
)
def test_a_bad_config_file_is_refused(nbllm, config, message):
    if config:
        Path("run.toml").write_text(config)
    assert message in nbllm(f"{TUNE} --config run.toml", code=2).stderr
