import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest

from tests.support import require_cards, run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        require_cards()
    return {"gpu_layers": "all" if request.param == "cuda" else 0, "matmul": "f32"}


class Server:
    def __init__(self, folder, port):
        self.address, self.store = f"127.0.0.1:{port}", str(folder / "models")
        own = {"OLLAMA_HOST": self.address, "OLLAMA_MODELS": self.store, "OLLAMA_NO_CLOUD": "1"}
        self.environment = os.environ | own | {"HOME": str(folder)}

    def create(self, name, modelfile):
        run("ollama", "create", name, "-f", modelfile, env=self.environment)

    def ask(self, what, **request):
        body = json.dumps(request | {"stream": False}).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.address}/api/{what}", body) as answer:
            return json.load(answer)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(folder := tmp_path_factory.mktemp("ollama"), free.getsockname()[1])
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(["ollama", "serve"], env=server.environment, stdout=log, stderr=log) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OLLAMA_MODELS", server.store)
        try:
            while "Listening" not in (folder / "log").read_text():
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
