"""A complete network: a list of layers, their connections, and a head."""

from torch import Tensor, nn

from segexport.network.heads import Head


class Network(nn.Module):
    """Maps images, float32 RGB in 0..1 [batch, channels, height, width], to the head's outputs.

    `input_indices` has an entry for each layer and a last one for the head: the index of the layer
    whose output it reads, or a list of them. A negative index is relative to the reading layer.
    """

    def __init__(
        self, layers: nn.ModuleList, input_indices: list[int | list[int]], head: Head
    ) -> None:
        super().__init__()
        self.layers = layers
        self.input_indices = input_indices
        self.head = head

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Run the backbone and neck. Returns the head's feature maps, finest level first."""
        outputs: list[Tensor] = []

        def select_inputs(indices: int | list[int]) -> Tensor | list[Tensor]:
            if isinstance(indices, int):
                return outputs[indices]
            return [outputs[index] for index in indices]

        for layer, indices in zip(self.layers, self.input_indices[:-1], strict=True):
            outputs.append(layer(select_inputs(indices) if outputs else images))
        return list(select_inputs(self.input_indices[-1]))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(self.extract_features(images))
