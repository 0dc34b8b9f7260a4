"""Chooses the kernels for a product, and brings its matrices into the form that those need."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nbllm.backends.cuda.access import bind_copy
from nbllm.backends.cuda.driver.memory import CardArray, Workspace, with_padding
from nbllm.backends.cuda.gemm import matmul, matvec, mma, wgmma
from nbllm.backends.cuda.gemm.decoding import Part, as_bf16, decoded
from nbllm.backends.cuda.gemm.product import Product
from nbllm.dtypes import DType
from nbllm.graph.fused import FEW_ROWS
from nbllm.runtime.backend import Launch

#: A thinner product, such as a LoRA factor's, is bound by memory, and three terms would only add passes.
THINNEST = 65


def multiply(work: Workspace, product: Product) -> Launch:
    """Adds the product's launches to the workspace's, and gives them all."""
    has_few_rows = product.transpose_b and product.c.rows <= FEW_ROWS and product.a.dtype is DType.F32
    with work.briefly():
        if has_few_rows and not product.bounds:
            work.add(matvec.bind(product))
        elif work.products == "bf16":
            _multiply_in_bf16(work, product)
        elif work.products == "bf16x3" and min(product.sizes[1:]) >= THINNEST:
            _multiply_in_three_terms(work, product)
        else:
            matmul.multiply(work, product)
    return work.launches


def _on_tensor_cores(product: Product) -> Launch:
    if product.bounds:
        return mma.bind_experts(product, product.bounds)
    return wgmma.bind(product) if product.c.card.uses_wgmma else mma.bind(product)


@contextmanager
def _through_scratch(work: Workspace, product: Product) -> Iterator[CardArray]:
    """Gives a matrix for the bare product. Afterwards, that and any addend go to the result."""
    c = product.c
    bare = work.take(c.rows, c.columns)
    yield with_padding(bare)
    work.add(bind_copy(c, bare, product.addend))


def _multiply_in_bf16(work: Workspace, product: Product) -> None:
    product = replace(product, a=as_bf16(work, product.a), b=as_bf16(work, product.b))
    if product.c.is_chunked and (product.addend is None or product.addend.is_chunked):
        work.add(_on_tensor_cores(product))
        return
    with _through_scratch(work, product) as bare:
        work.add(_on_tensor_cores(replace(product, c=bare, addend=None)))


def _multiply_in_three_terms(work: Workspace, product: Product) -> None:
    """Multiplies in three bf16 products.

    Each operand is the sum of two bf16 matrices, which hold 16 of its bits. The product of the two remainders
    is too small to matter. The tensor cores cut their sums off where float32 would round, so the large term
    comes last, and any addend after that.
    """

    def add_terms(c: CardArray) -> None:
        a = as_bf16(work, product.a)
        term = replace(product, c=c, a=a, addend=None)
        if product.b.dtype is not DType.BF16:
            with work.briefly():
                work.add(_on_tensor_cores(replace(term, b=decoded(work, [Part(product.b)], remainder=True))))
            term = replace(term, addend=c)
        term = replace(term, b=as_bf16(work, product.b))
        work.add(_on_tensor_cores(replace(term, a=decoded(work, [Part(product.a)], remainder=True))))
        work.add(_on_tensor_cores(replace(term, addend=c)))

    if product.c.is_chunked and product.addend is None:
        add_terms(product.c)
        return
    with _through_scratch(work, product) as bare:
        add_terms(bare)
