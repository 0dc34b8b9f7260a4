import pytest

from tests.support import require_cards


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        require_cards()
    return {"gpu_layers": "all" if request.param == "cuda" else 0, "matmul": "f32"}
