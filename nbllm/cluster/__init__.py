"""The processes that share a job: one, or all that mpiexec started. Each runs the whole job's code."""

from nbllm.cluster.launcher import joined, launched, together
from nbllm.cluster.ranks import Ranks, alone, current

__all__ = ["Ranks", "alone", "current", "joined", "launched", "together"]
