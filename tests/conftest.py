import gc
import os

import pytest
from hypothesis import settings

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from tests.datasets.templates import MARKERS, TEMPLATES
from tests.support import EXACT_SITE, LIGHTHOUSE, ROOT, SMALL, edited

settings.register_profile("repeatable", deadline=None, derandomize=True, database=None)
settings.load_profile("repeatable")


#: The tests that start many processes, compile more kernels or need other programs.
SLOW = """
    backends/test_cpu.py backends/test_other_processors.py backends/test_tensor_cores.py
    cli/test_flags.py cli/test_placement.py cli/test_signals.py cluster cuda faults formats/test_hub.py fuzz
    models/test_architectures.py peers reports training/test_memory.py training/test_sharing.py
""".split()  # noqa: SIM905


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests")
    parser.addoption("--slow", action="store_true", help="run only the slow tests")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_") and (config.option.quick or config.option.slow):
        is_slow = any(collection_path.is_relative_to(ROOT / "tests" / path) for path in SLOW)
        return is_slow != config.option.slow or None
    return None


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # the workers fill the cores, so more threads would only wait
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("NUMBA_NUM_THREADS", "1")


def pytest_collection_finish():
    """The peers' imports leave millions of objects, which every full collection would visit."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def cpu_unless_marked(request, monkeypatch):
    """So that the tests mean the same on a machine with a GPU."""

    def no_cards(*_):
        raise nbllm.NbllmError("this test hides them")

    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr("nbllm.planning.placement.find_cards", no_cards)


@pytest.fixture(scope="session", autouse=True)
def exact_by_default():
    """Makes --matmul auto choose float32 on every processor, also in the processes that tests start.

    It yields the function that it has replaced.
    """
    from nbllm.backends.cpu.gemm import micro_kernels  # Numba must load after pytest_configure

    original = micro_kernels.outruns_float32
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(micro_kernels, "outruns_float32", lambda products: False)
        patch.setenv("PYTHONPATH", str(EXACT_SITE), prepend=os.pathsep)
        yield original


@pytest.fixture
def rounding_by_default(monkeypatch, exact_by_default):
    """Lets --matmul auto choose bf16 or int8, as it does for users."""
    monkeypatch.setattr("nbllm.backends.cpu.gemm.micro_kernels.outruns_float32", exact_by_default)
    folders = os.environ["PYTHONPATH"].split(os.pathsep)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(each for each in folders if each != str(EXACT_SITE)))


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """A random model whose tokens are single bytes."""
    path = tmp_path_factory.mktemp("model") / "small.gguf"
    nbllm.init(path, nbllm.InitSettings(**SMALL))
    return path


@pytest.fixture(scope="session")
def short_text(tmp_path_factory):
    """600 bytes, and so 600 tokens for the small model."""
    path = tmp_path_factory.mktemp("text") / "short.txt"
    path.write_bytes(LIGHTHOUSE.read_bytes()[:600])
    return path


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """Untied and trained a little, with rows that every block type divides."""
    folder, size = tmp_path_factory.mktemp("wide"), {"width": 256, "feed_forward": 512, "layers": 3}
    nbllm.init(folder / "new.gguf", nbllm.InitSettings(**SMALL | size, tied=False))
    settings = nbllm.FinetuneSettings(context=128, steps=40, learning_rate=1e-3, val_split=0, devices=())
    nbllm.finetune(folder / "new.gguf", LIGHTHOUSE, folder / "wide.gguf", settings)
    return folder / "wide.gguf"


@pytest.fixture(scope="session")
def quantized_model(wide_model):
    path = wide_model.with_name("q4_k_m.gguf")
    nbllm.convert(wide_model, path, nbllm.ConvertSettings(type="q4_k_m"))
    return path


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Its tokens are bytes and the markers of every template, and its own template is ChatML."""
    path = tmp_path_factory.mktemp("chat") / "chat.gguf"
    nbllm.init(path, nbllm.InitSettings(**SMALL | {"vocabulary": 261 + len(MARKERS)}, context=2048))
    tokens, kinds = (
        read_gguf(path).get(f"tokenizer.ggml.{key}", list)[:261] for key in ("tokens", "token_type")
    )
    metadata = {
        "tokenizer.ggml.tokens": tokens + MARKERS,
        "tokenizer.ggml.token_type": kinds + [3] * len(MARKERS),
        "tokenizer.ggml.padding_token_id": 0,
        "tokenizer.chat_template": TEMPLATES["chatml"],
    }
    return edited(path, path, metadata)


@pytest.fixture
def steady_process(monkeypatch):
    """The process around the tensors counts as nothing."""
    monkeypatch.setattr("nbllm.host.resident_memory", lambda: 0)
    for name in ("LOADING_KERNELS", "COMPILING_KERNELS"):
        monkeypatch.setattr(f"nbllm.planning.budget.{name}", 0)


@pytest.fixture
def tune(tmp_path, small_model, short_text):
    def tune(model=small_model, text=short_text, on_progress=None, output="out.gguf", **settings):
        settings = nbllm.FinetuneSettings(**{"context": 32, "log": tmp_path / "log.jsonl"} | settings)
        return nbllm.finetune(model, text, tmp_path / output, settings, on_progress=on_progress)

    return tune


@pytest.fixture
def plan(tmp_path, small_model, short_text):
    def plan(model=small_model, text=short_text, assume_gpu=None, **settings):
        settings = nbllm.FinetuneSettings(**{"context": 32} | settings)
        return nbllm.plan_finetune(model, text, tmp_path / "out.gguf", settings, assume_gpu=assume_gpu)

    return plan
