import pytest

from tests.support import public_data


@pytest.fixture(autouse=True)
def as_users_run_it(rounding_by_default):
    pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds 10 kB and 100 kB of text, and the models as they are asked for."""
    folder, text = tmp_path_factory.mktemp("benchmark"), public_data("shakespeare.txt").read_bytes()
    for size in (10, 100):
        (folder / f"{size}kB.txt").write_bytes(text[: size * 1000])
    yield folder
    for path in folder.glob("*.gguf"):
        path.unlink()
