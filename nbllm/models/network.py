"""A model's forward graph, from a batch of tokens to their losses. Scoring and training share it."""

import numpy as np

from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.graph import ops
from nbllm.graph.tensor import Role
from nbllm.models.architectures import architecture_of
from nbllm.models.blocks import Blocks
from nbllm.models.hyperparameters import WINDOW
from nbllm.models.weights import Tuning, Weights
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch


class Network:
    def __init__(self, model: ModelFile, rows: int, tuning: Tuning | None = None, context: int = 1) -> None:
        """Checks every tensor and setting of the file, and loads none. `context` is the window's length."""
        architecture = architecture_of(model)
        model.require_readable_tensors()
        blocks = Blocks(model, rows, context, Weights(model, tuning or Tuning()), architecture.BIASED)
        x, self.head = architecture.forward(blocks), blocks.head
        #: What the head gets for each scored row.
        self.hidden = blocks.apply(ops.GetRows(), x, blocks.input("scored_rows"), name="output.scored")
        scored = self.hidden, blocks.input("targets"), blocks.input("count")
        self.losses, self.top = self.head.losses(blocks.graph, *scored)
        self.losses.role = self.top.role = Role.RESULT
        unheeded = blocks.size.unheeded()
        #: A sliding window that the file records and llama.cpp does not apply to this architecture, or 0.
        self.ignored_window = blocks.size.count(WINDOW) if WINDOW in unheeded else 0
        unused = [f"tensor {name}" for name in sorted(blocks.weights.unused)]
        unused += [f"setting {model.architecture}.{key}" for key in unheeded if key != WINDOW]
        if unused:
            raise model.error(
                f"nbllm's {model.architecture} has no use for the {unused[0]}, "
                "and ignoring it could give wrong results."
            )
        self.rows, self.graph, self.weights = rows, blocks.graph, blocks.weights
        self.size, self.blocks, self.inputs = blocks.size, blocks.size.layers, blocks.inputs
        self.constants = blocks.constants
        self.block_spans, self.linear_weights = blocks.spans, blocks.linear_weights

    def run(self, program: Program, graph: str, batch: Batch) -> tuple[Array, Array]:
        """Runs a graph that contains this one. Gives each target's loss, and if it was the top choice."""
        ids = np.concatenate([batch.tokens, batch.targets])
        if not 0 <= ids.min() <= ids.max() < self.head.weight.shape[0]:  # a kernel would read past its table
            raise NbllmError("The data has a token that is not in the model's vocabulary.")
        for (name, window), tensor in self.inputs.items():
            values = batch.starts_within(window) if window else getattr(batch, name)
            program.write(tensor, np.array(values, np.int32, ndmin=1))
        program.run(graph)
        losses, top = (program.read(result)[: batch.count] for result in (self.losses, self.top))
        return losses.astype(np.float64), top == batch.targets[: batch.count]
