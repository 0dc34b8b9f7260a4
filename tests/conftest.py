import pytest
from hypothesis import settings

import nbllm
from tests.support import LIGHTHOUSE, SMALL

settings.register_profile("repeatable", deadline=None, derandomize=True, database=None)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def cpu_unless_marked(request, monkeypatch):
    """So that the tests mean the same on a machine with a GPU."""

    def no_cards(_):
        raise nbllm.NbllmError("this test hides them")

    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr("nbllm.models.placement.find_cards", no_cards)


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
