import pytest

from nbllm.backends.cpu.backend import CpuBackend


@pytest.fixture(params=[1, 2, 7, 64], ids=lambda workers: f"cpu{workers}")
def backend(request):
    return CpuBackend(request.param)
