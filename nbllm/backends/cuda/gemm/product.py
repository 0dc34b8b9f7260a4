"""The description of a matrix product, which every kernel for one takes."""

from dataclasses import dataclass

from nbllm.backends.cuda.driver.memory import CardArray

#: Whether A is transposed, and whether B is.
Form = tuple[bool, bool]
#: The forms of Y = X·Wᵀ, dX = dY·W and dW = dYᵀ·X.
FORMS = (False, True), (False, False), (True, False)


def form_name(form: Form) -> str:
    return "".join("_" + "nt"[transposed] for transposed in form)


@dataclass(frozen=True)
class Product:
    """c = a · b, plus any addend. A transposed operand is stored the other way."""

    c: CardArray
    a: CardArray
    b: CardArray
    transpose_a: bool = False
    transpose_b: bool = False
    addend: CardArray | None = None
    #: If given, only the first live[0] − skipped stored rows of `a` count. The tensor cores skip only whole
    #: tiles of the others, so where those rows must not reach the result, they must be zero.
    live: CardArray | None = None
    skipped: int = 0
    #: If given, each expert has a product of its own, on its range of routes.
    bounds: CardArray | None = None
    #: The most rows that an expert has in c.
    longest: int = 0

    @property
    def form(self) -> Form:
        return self.transpose_a, self.transpose_b

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The sizes m, n and k, where c is (m, n) and k is the depth."""
        return self.c.rows, self.c.columns, self.a.rows if self.transpose_a else self.a.columns
