from tests.cli.conftest import nbllm  # noqa: F401  (a fixture)
