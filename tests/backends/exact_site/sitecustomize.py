"""Makes --matmul auto choose float32 on the CPU, in each Python that has this folder on its PYTHONPATH.

The patch waits until nbllm imports its micro-kernels, so a process starts up as it does for users.
"""

import sys
from importlib.machinery import PathFinder


class ExactProducts:
    def find_spec(self, name, path, target=None):
        if name != "nbllm.backends.cpu.gemm.micro_kernels":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.outruns_float32 = lambda products: False

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, ExactProducts())
