"""How the ranks of a gang talk to each other."""

from gpuboost.collective.communicator import Communicator
from gpuboost.collective.transport import Aborted, SingleRank, Transport

__all__ = ["Aborted", "Communicator", "SingleRank", "Transport"]
