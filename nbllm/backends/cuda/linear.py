"""The linear ops, and the choice of a GEMM for each product."""

from nbllm.backends.cuda import matmul, tensor_matmul
from nbllm.backends.cuda.compiler import implements
from nbllm.backends.cuda.matmul import Product
from nbllm.backends.cuda.matvec import bind_matvec
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.tile import Form
from nbllm.dtypes import DType, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


def product_scratch(
    m: int, n: int, k: int, form: Form, dtype: DType, multiprocessors: int, bf16: bool
) -> Shape:
    if bf16 and tensor_matmul.suits(m, n, k):
        return (tensor_matmul.scratch_size(m, n, k, form, dtype, multiprocessors),)
    return (matmul.scratch_size(m, n, k, multiprocessors),)


def bind_product(product: Product, scratch: CardArray, bf16: bool) -> Launch:
    bind = tensor_matmul.bind if bf16 and tensor_matmul.suits(*product.sizes) else matmul.bind
    return bind(product, scratch)


def _scratch(node: Node, multiprocessors: int, *, bf16: bool = False) -> list[Shape]:
    (m, n), (a, b) = node.outputs[0].shape, node.inputs[:2]
    form = isinstance(node.op, ops.LinearBackwardWeight), isinstance(node.op, ops.Linear)
    return [product_scratch(m, n, a.shape[not form[0]], form, b.dtype, multiprocessors, bf16)]


@implements(ops.Linear, _scratch, weight=1)
def _linear(
    node: Node, y: CardArray, x: CardArray, weight: CardArray, *rest: CardArray, bf16: bool = False
) -> Launch:
    dtype, addend = node.inputs[1].dtype, rest[0].broadcast(y.rows) if node.inputs[2:] else None
    if y.rows == 1:
        return bind_matvec(y, x, weight, dtype, addend)
    return bind_product(Product(y, x, weight, dtype, transpose_b=True, addend=addend), rest[-1], bf16)


@implements(ops.LinearBackwardInput, _scratch, weight=1)
def _linear_backward_input(
    node: Node, dx: CardArray, dy: CardArray, weight: CardArray, scratch: CardArray, *, bf16: bool = False
) -> Launch:
    product = Product(dx, dy, weight, node.inputs[1].dtype, addend=dx if node.accumulate else None)
    return bind_product(product, scratch, bf16)


@implements(ops.LinearBackwardWeight, _scratch)
def _linear_backward_weight(
    node: Node, dweight: CardArray, dy: CardArray, x: CardArray, scratch: CardArray, *, bf16: bool = False
) -> Launch:
    product = Product(dweight, dy, x, transpose_a=True, addend=dweight if node.accumulate else None)
    return bind_product(product, scratch, bf16)
