"""A checkpoint's own PyTorch network as a runtime session, which serves as the reference."""

import numpy as np
import torch

from segexport.checkpoint import Checkpoint
from segrun.backends import Session, Tensors, TensorSpec
from segrun.model import IMAGES, OUTPUTS, to_metadata


class TorchSession(Session):
    device = "cpu (PyTorch)"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.network = checkpoint.network
        self.input = TensorSpec(IMAGES, np.float32, (None, checkpoint.channels, None, None))
        self.metadata = to_metadata(checkpoint.info)

    def execute(self, inputs: Tensors) -> Tensors:
        with torch.no_grad():
            outputs = self.network(torch.from_numpy(inputs[IMAGES]))
        return {name: output.numpy() for name, output in zip(OUTPUTS, outputs, strict=True)}
