"""A model's forward graph, from a batch of tokens to their losses. Scoring and training share it."""

import numpy as np

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile
from nbllm.graph.tensor import Role
from nbllm.models.architectures import architecture_of
from nbllm.models.blocks import Blocks
from nbllm.models.weights import Tuning
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch


class Network:
    def __init__(self, model: ModelFile, rows: int, tuning: Tuning | None = None) -> None:
        """Checks every tensor of the file against its metadata, and loads none."""
        architecture = architecture_of(model)
        model.require_readable_tensors()
        blocks = Blocks(model, rows, tuning or Tuning())
        self.losses, self.top = blocks.output_loss(architecture.forward(blocks))
        self.losses.role = self.top.role = Role.RESULT
        if blocks.weights.unused:
            raise model.error(
                f"nbllm's {model.architecture} has no use for the tensor {min(blocks.weights.unused)}, "
                "and ignoring it would give wrong results."
            )
        self.rows, self.graph, self.weights = rows, blocks.graph, blocks.weights
        self.blocks, self._inputs = blocks.size.layers, blocks.inputs
        self.block_spans, self.linear_weights = blocks.spans, blocks.linear_weights

    def run(self, program: Program, graph: str, batch: Batch) -> tuple[Array, Array]:
        """Runs a graph that contains this one. Gives each target's loss, and if it was the top choice."""
        for name, tensor in vars(self._inputs).items():
            program.write(tensor, np.array(getattr(batch, name), np.int32, ndmin=1))
        program.run(graph)
        losses, top = (program.read(result)[: batch.count] for result in (self.losses, self.top))
        return losses.astype(np.float64), top == batch.targets[: batch.count]
