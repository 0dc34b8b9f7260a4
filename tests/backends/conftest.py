import pytest

from nbllm.backends.cpu.backend import CpuBackend
from tests.support import require_cards


@pytest.fixture(params=["cpu1", "cpu7", "cpu64", pytest.param("cuda", marks=pytest.mark.cuda)])
def backend(request):
    if request.param != "cuda":
        return CpuBackend(int(request.param.removeprefix("cpu")))
    card = require_cards()[0]
    from nbllm.backends.cuda.backend import CudaBackend

    if card.model == "simulator" and getattr(request.node.callspec.params.get("case"), "large", False):
        pytest.skip("too large for the simulator")
    return CudaBackend(card)
