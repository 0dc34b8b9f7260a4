"""Split files, and -hf against a stand-in for the hub on this machine."""

import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import threading
from urllib.parse import unquote, urlparse

import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from tests.support import HARBOUR, NBLLM, SHAPES, TINY, edited, stored_bytes

COMMIT = "c" * 40
GATED = "Access to this model is restricted. Visit its page to ask for access."


def write_part(path, number, count, tensors):
    model = read_gguf(TINY)
    place = {"split.no": number, "split.count": count, "split.tensors.count": len(model.tensors)}
    return edited(TINY, path, place, dict.fromkeys(model.tensors) | tensors)


def split(folder, stem):
    tensors = list(read_gguf(TINY).tensors.items())
    return [
        write_part(folder / f"{stem}-0000{at + 1}-of-00003.gguf", at, 3, dict(tensors[at::3]))
        for at in range(3)
    ]


def test_any_part_stands_for_the_whole(tmp_path):
    for path in split(tmp_path, "tiny"):
        assert stored_bytes(path) == stored_bytes(TINY)
        assert read_gguf(path).metadata == read_gguf(TINY).metadata


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda parts: parts[1].unlink(), "00002-of-00003.gguf is missing"),
        (lambda parts: parts[2].write_bytes(parts[2].read_bytes()[:-99]), "00003.gguf is truncated"),
        (lambda parts: parts[2].write_bytes(parts[1].read_bytes()), "not part 3 of the same split"),
        (lambda parts: write_part(parts[1], 1, 3, {}), "parts hold 25 tensors, where 38"),
    ],
)
def test_a_broken_split_is_refused(tmp_path, damage, message):
    damage(parts := split(tmp_path, "tiny"))
    with pytest.raises(nbllm.NbllmError, match=message):
        read_gguf(parts[0])


def test_no_part_is_overwritten(tmp_path):
    parts = split(tmp_path, "tiny")
    with pytest.raises(nbllm.NbllmError, match="would overwrite"):
        nbllm.convert(parts[0], parts[2])


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves a folder's OWNER/NAME subfolders through the three routes that the client takes."""

    def do_GET(self):
        route = unquote(urlparse(self.path).path).strip("/").split("/")
        self.server.requests.append("/".join(route))
        if self.server.is_down:
            self.send_error(503)
            return
        commit = self.server.commit
        is_api = route[0] == "api"
        route = route[route[0] == "datasets" :]
        repository = self.server.root.joinpath(*route[2 * is_api :][:2])
        body = None
        if is_api and repository.is_dir() and route[2:]:
            files = [x.relative_to(repository).as_posix() for x in repository.rglob("*") if x.is_file()]
            tree = [{"type": "file", "path": x, "size": 1, "oid": commit} for x in files]
            about = {"id": "/".join(route[2:4]), "sha": commit, "siblings": [{"rfilename": x} for x in files]}
            body = json.dumps(tree if "tree" in route else about).encode()
        elif route[2:3] == ["resolve"] and (file := repository.joinpath(*route[4:])).is_file():
            body = file.read_bytes()
        status = 404 if body is None else 200
        body = body or b""
        headers = {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": commit,
        }
        if (
            status == 200
            and "gated" not in route
            and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")))
        ):
            status = 206
            whole = len(body)
            body = body[int(asked[1]) : int(asked[2]) + 1]
            headers |= {"Content-Length": len(body), "Content-Range": f"bytes {asked[1]}-{asked[2]}/{whole}"}
        elif "gated" in route and "resolve" in route:
            status = 403
            body = b""
            headers = {"Content-Length": 0, "X-Error-Code": "GatedRepo", "X-Error-Message": GATED}
        elif self.command == "GET" and "resolve" in route:
            self.server.downloads.append(route[-1])
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root = tmp_path_factory.mktemp("hub")
    server.requests = []
    server.downloads = []
    server.commit = COMMIT
    server.is_down = False
    several = server.root / "owner" / "tiny-GGUF"
    one = server.root / "owner" / "one"
    for folder in (several / "F32", one):
        folder.mkdir(parents=True)
    for file_type in ("q4_k_m", "q8_0", "bf16", "f16"):
        nbllm.convert(TINY, several / f"tiny-{file_type.upper()}.gguf", nbllm.ConvertSettings(type=file_type))
    (several / "mmproj-tiny-F16.gguf").write_text("not a language model")
    split(several / "F32", "tiny-F32")
    (one / "model.gguf").write_bytes(TINY.read_bytes())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture
def environment(hub, tmp_path):
    kept = {
        key: value
        for key, value in os.environ.items()
        if key == "HF_HUB_DISABLE_SYMLINKS" or not (key.startswith("HF_") or "proxy" in key.lower())
    }
    return kept | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}


@pytest.fixture
def command(hub, environment, tmp_path):
    """The client reads its settings as it is imported, so each call is a process."""

    def call(*words):
        hub.requests.clear()
        hub.downloads.clear()
        line = [*NBLLM, *map(str, words)]
        return subprocess.run(line, capture_output=True, encoding="utf-8", env=environment, cwd=tmp_path)

    return call


@pytest.fixture
def convert(command):
    return lambda *flags: command("convert", *flags, "-o", "out.gguf")


def test_a_data_set_trains_on_its_train_split_and_holds_out_its_validation_split(hub, command):
    shutil.copytree(SHAPES / "split-folder", hub.root / "owner" / "rows" / "data")
    (hub.root / "owner" / "rows" / "README.md").write_text("Rows.")
    done = command("finetune", "-m", TINY, "-f", "owner/rows", "--dry-run")
    assert "Samples: 6 to train on and 6 held out" in done.stderr
    assert "Skipped owner/rows/data/test.jsonl" in done.stderr
    assert not any("test.jsonl" in request for request in hub.requests)
    done = command("tokenize", "-m", TINY, "-f", "hf:owner/rows:validation", "--offline")
    assert done.stdout.startswith("owner/rows/data/valid.jsonl, line 1:")
    assert not hub.requests
    assert "the hub did not provide it" in command("tokenize", "-m", TINY, "-f", "hf:owner/none").stderr


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("tiny-GGUF", "tiny-Q4_K_M.gguf"),
        ("tiny-GGUF:f16", "tiny-F16.gguf"),
        ("tiny-GGUF:F32", "F32/tiny-F32-00001-of-00003.gguf"),
        ("one", "model.gguf"),
    ],
)
def test_hf_fetches_one_model_and_then_works_offline(tmp_path, hub, convert, name, file):
    source = hub.root / "owner" / name.partition(":")[0] / file
    nbllm.convert(source, tmp_path / "expected.gguf")
    for flags in ([], ["--offline"]):
        done = convert("-hf", f"owner/{name}", *flags)
        assert done.returncode == 0, done.stderr
        assert stored_bytes(tmp_path / "out.gguf") == stored_bytes(tmp_path / "expected.gguf")
        fetched = {route.rpartition("/")[2] for route in hub.requests if "/resolve/" in route}
        assert fetched == {path.name for path in read_gguf(source).paths if not flags}


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (
            "-hf owner/tiny-GGUF:Q2_K",
            1,
            "no Q2_K models. Choose one with -hf owner/tiny-GGUF:QUANT, from F32/",
        ),
        ("-hf owner/absent", 1, "the hub did not provide it"),
        ("-hf owner/one --offline", 1, "--offline is set"),
        ("-hf tiny", 1, "-hf takes OWNER/NAME"),
        ("-m owner/tiny-GGUF", 1, "use -hf owner/tiny-GGUF"),
        ("-hf owner/one -m model.gguf", 2, "either with -m or with -hf"),
    ],
)
def test_a_bad_choice_says_what_there_is(convert, flags, code, message):
    done = convert(*flags.split())
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr


def published(hub, name, *files, source=TINY):
    (folder := hub.root / "owner" / name).mkdir()
    for file in files:
        shutil.copy(source, folder / file)
    return folder


DRAFTS = [f"{kind}-tiny-Q4_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark")]


@pytest.mark.parametrize(
    ("files", "tag", "taken"),
    [
        (["tiny-Q4_0.gguf", *DRAFTS, "tiny-mtp-Q4_0.gguf"], ":Q4_0", "tiny-Q4_0.gguf"),
        (["tiny-Q4_0.gguf", "big-tiny-Q4_0.gguf"], ":tiny-Q4_0.gguf", "tiny-Q4_0.gguf"),
        (["tiny-BF16.gguf", "tiny-Q8_0.gguf", "mtp-tiny-Q4_K_M.gguf"], "", "tiny-Q8_0.gguf"),
        ([*DRAFTS, "tiny-Q5_0.gguf", "tiny-Q6_K.gguf"], "", "tiny-Q5_0.gguf"),
        (["tiny-mtp-Q4_0.gguf"], "", "tiny-mtp-Q4_0.gguf"),
    ],
)
def test_hf_chooses_as_llama_cpp_does_and_never_a_draft(tmp_path, hub, convert, files, tag, taken):
    published(hub, tmp_path.name, *files)
    done = convert("-hf", f"owner/{tmp_path.name}{tag}")
    assert (done.returncode, hub.downloads) == (0, [taken]), done.stderr


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv6"}, "'rwkv6' is unknown"),
        ({"llama.novelty": 1}, "--ignore-key llama.novelty"),
        ({"llama.feed_forward_length": 8}, "its metadata implies"),
        ({"tokenizer.ggml.pre": "novel"}, "novel"),
    ],
)
def test_a_gguf_is_refused_from_its_header(tmp_path, hub, command, metadata, message):
    longer_than_one_request = {"general.description": "x" * 2**19}
    source = edited(TINY, tmp_path / "source.gguf", longer_than_one_request | metadata)
    published(hub, tmp_path.name, "model.gguf", source=source)
    line = "perplexity", "-hf", f"owner/{tmp_path.name}", "-f", HARBOUR, "-c", 32, "--chunks", 1
    done = command(*line)
    assert (done.returncode, message in done.stderr, hub.downloads) == (1, True, []), done.stderr
    if "ignore" in message:
        assert command(*line, *message.split()).returncode == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "rwkv6"}, "'rwkv6' is unknown"),
        ({"quantization_config": {"bits": 4}}, "quantized for transformers"),
        ({"num_key_value_heads": 3}, "cannot be grouped"),
        ({}, None),
    ],
)
def test_a_transformers_model_is_refused_from_its_configuration(tmp_path, hub, convert, changes, message):
    nbllm.convert(TINY, folder := hub.root / "owner" / tmp_path.name, nbllm.ConvertSettings(to="hf"))
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )
    done = convert("-m", f"owner/{tmp_path.name}")
    assert message in done.stderr if message else done.returncode == 0, done.stderr
    assert ("model.safetensors" in hub.downloads) == (message is None)


@pytest.mark.parametrize("flag", ["-m", "-hf"])
def test_a_gated_model_says_where_to_ask_for_access(hub, convert, flag):
    if not (hub.root / "owner" / "gated").exists():
        published(hub, "gated", "model.gguf", "config.json")
    assert GATED in convert(flag, "owner/gated").stderr
