import shlex
import shutil

import pytest
from click.testing import CliRunner

from nbllm_cli.main import main


@pytest.fixture
def nbllm(tmp_path, monkeypatch, small_model, short_text):
    """Runs a command line in a folder that holds model.gguf and text.txt."""
    shutil.copy(small_model, tmp_path / "model.gguf")
    shutil.copy(short_text, tmp_path / "text.txt")
    monkeypatch.chdir(tmp_path)

    def run(line, code=0, input=None):
        result = CliRunner().invoke(main, shlex.split(line), input, catch_exceptions=False)
        assert code in (None, result.exit_code), result.output
        return result

    return run
