"""Builds a YOLOv5-seg network from an architecture YAML, or replaces a network's classes."""

import math
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from segexport.errors import TrainingError
from segexport.labels.parsing import Document, read_yaml
from segexport.network.blocks import C3, SPPF, Bottleneck, Concat, Conv
from segexport.network.heads import AnchorHead
from segexport.network.limits import check_layer_count, check_spec, run_with_activation_limit
from segexport.network.model import Network
from segexport.network.prototypes import PrototypeBranch
from segexport.network.spec import serialize_layer

# An anchor's output columns are its box, objectness, class scores and mask coefficients.
OBJECTNESS_COLUMN = 4
_FIRST_CLASS_COLUMN = 5

_INPUT_CHANNELS = 3
_CHANNEL_MULTIPLE = 8
_LAYERS_PER_BOTTLENECK = 9
_BATCH_NORM_EPSILON = 1e-3
_BATCH_NORM_MOMENTUM = 0.03
# The initial objectness bias assumes this many objects in an image of this size.
_PRIOR_OBJECT_COUNT = 8
_PRIOR_IMAGE_SIDE_PIXELS = 640


def build_network(path: Path, class_count: int) -> Network:
    """Return an untrained network from a file in the format of yolov5's model definitions.

    Raises LabelError if it is not YAML, and TrainingError if it is invalid or exceeds the limits.
    """
    architecture = read_yaml(path, as_text=False)
    try:
        # Building on the meta device checks the size of the weights without allocating them.
        with torch.device("meta"):
            check_spec(serialize_layer(_NetworkBuilder(architecture).build_network(class_count)))
        network = _NetworkBuilder(architecture).build_network(class_count)
        side = max(network.head.strides)
        # A forward pass also reveals layers whose shapes do not fit together.
        run_with_activation_limit(network, torch.zeros(1, _INPUT_CHANNELS, side, side))
    except KeyError as error:
        raise TrainingError(f"{path} is not a YOLOv5 architecture: it has no {error}.") from error
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise TrainingError(f"Cannot build the network of {path}: {error}.") from error
    return network


def replace_classes(network: Network, old_names: list[str], new_names: list[str]) -> Network:
    """Give `network` a head for `new_names`, in place. Only new classes start untrained."""
    old_head = cast(AnchorHead, network.head)
    new_head = _create_head(
        [cast(nn.Conv2d, conv).in_channels for conv in old_head.output_convs],
        old_head.strides,
        old_head.anchors,
        len(new_names),
        old_head.prototype_branch,
    )
    # Maps each column of the new head to the column of the old head that initializes it.
    common_columns = [*range(_FIRST_CLASS_COLUMN), *range(-old_head.coefficient_count, 0)]
    source_columns = {column: column for column in common_columns}
    for class_id, name in enumerate(new_names):
        if name in old_names:
            old_column = _FIRST_CLASS_COLUMN + old_names.index(name)
            source_columns[_FIRST_CLASS_COLUMN + class_id] = old_column
    for new_parameter, old_parameter in zip(
        new_head.output_convs.parameters(), old_head.output_convs.parameters(), strict=True
    ):
        old_values = old_parameter.data.view(old_head.anchor_count, old_head.column_count, -1)
        new_values = new_parameter.data.view(new_head.anchor_count, new_head.column_count, -1)
        new_values[:, list(source_columns)] = old_values[:, list(source_columns.values())]
    network.head = new_head
    return network


class _NetworkBuilder:
    """Builds one network, and tracks each layer's output channels and stride."""

    def __init__(self, architecture: Document) -> None:
        self._architecture = architecture
        self._layers: list[nn.Module] = []
        self._channels: list[int] = []
        self._strides: list[int] = []
        self._module_count = 0

    def build_network(self, class_count: int) -> Network:
        if self._architecture.get("activation"):
            raise ValueError("only the default activation, SiLU, can be trained from scratch")
        rows = self._architecture["backbone"] + self._architecture["head"]
        *body_rows, (head_sources, _, head_type, head_arguments) = rows
        for source, repeats, layer_type, arguments in body_rows:
            self._add_layer(source, repeats, layer_type, arguments)
        if head_type != "Segment" or not isinstance(self._architecture["anchors"], list):
            raise ValueError("it must end in a Segment layer, and list the anchors of each level")
        head = self._build_head(head_sources, head_arguments, class_count)
        return Network(nn.ModuleList(self._layers), [row[0] for row in rows], head).eval()

    def _scale_channels(self, channels: int) -> int:
        scaled = float(channels) * float(self._architecture["width_multiple"])
        return math.ceil(scaled / _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE

    def _add_layer(
        self, source: int | list[int], repeats: int, layer_type: str, arguments: list[Any]
    ) -> None:
        sources = [source] if isinstance(source, int) else source
        in_channels = self._channels[sources[0]] if self._layers else _INPUT_CHANNELS
        stride = self._strides[sources[0]] if self._layers else 1
        depth = max(round(float(repeats) * float(self._architecture["depth_multiple"])), 1)
        # Checked before construction, which takes time even on the meta device.
        self._module_count += _LAYERS_PER_BOTTLENECK * depth if layer_type == "C3" else 1
        check_layer_count(self._module_count)
        if repeats != 1 and layer_type != "C3":
            raise ValueError(f"only C3 can be repeated, not {layer_type}")

        layer: nn.Module
        if layer_type == "C3":
            out_channels = self._scale_channels(arguments[0])
            layer = _create_c3(in_channels, out_channels, depth, *arguments[1:2])
        elif layer_type == "Conv":
            out_channels = self._scale_channels(arguments[0])
            layer = _create_conv(in_channels, out_channels, *arguments[1:])
            stride *= arguments[2] if len(arguments) > 2 else 1
        elif layer_type == "SPPF":
            out_channels = self._scale_channels(arguments[0])
            layer = _create_sppf(in_channels, out_channels, *arguments[1:])
        elif layer_type == "nn.Upsample":
            out_channels = in_channels
            layer = nn.Upsample(scale_factor=arguments[1], mode=arguments[2])
            stride //= arguments[1]
            if not stride:
                raise ValueError("nn.Upsample makes a feature map that is larger than the image")
        elif layer_type == "Concat":
            out_channels = sum(self._channels[index] for index in sources)
            layer = Concat()
        else:
            raise ValueError(f"{layer_type} is not one of Conv, C3, SPPF, nn.Upsample and Concat")
        self._layers.append(layer)
        self._channels.append(out_channels)
        self._strides.append(stride)

    def _build_head(self, sources: list[int], arguments: list[Any], class_count: int) -> AnchorHead:
        coefficient_count = arguments[2]
        hidden_channels = self._scale_channels(arguments[3])
        channels = [self._channels[index] for index in sources]
        strides = [self._strides[index] for index in sources]
        prototype_branch = PrototypeBranch(
            _create_conv(channels[0], hidden_channels, kernel_size=3),
            nn.Upsample(scale_factor=2),
            _create_conv(hidden_channels, hidden_channels, kernel_size=3),
            _create_conv(hidden_channels, coefficient_count),
        )
        anchor_rows = [list(map(float, level)) for level in self._architecture["anchors"]]
        anchors_in_pixels = torch.tensor(anchor_rows).view(len(sources), -1, 2)
        anchors_in_cells = anchors_in_pixels / torch.tensor(strides).view(-1, 1, 1)
        return _create_head(channels, strides, anchors_in_cells, class_count, prototype_branch)


def _create_conv(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    padding: int | None = None,
) -> Conv:
    if padding is None:
        padding = kernel_size // 2
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    batch_norm = nn.BatchNorm2d(out_channels, _BATCH_NORM_EPSILON, _BATCH_NORM_MOMENTUM)
    return Conv(conv, nn.SiLU(), batch_norm)


def _create_c3(in_channels: int, out_channels: int, depth: int, shortcut: bool = True) -> C3:
    hidden_channels = out_channels // 2
    bottlenecks = (
        Bottleneck(
            _create_conv(hidden_channels, hidden_channels),
            _create_conv(hidden_channels, hidden_channels, kernel_size=3),
            shortcut,
        )
        for _ in range(depth)
    )
    return C3(
        _create_conv(in_channels, hidden_channels),
        _create_conv(in_channels, hidden_channels),
        _create_conv(2 * hidden_channels, out_channels),
        nn.Sequential(*bottlenecks),
    )


def _create_sppf(in_channels: int, out_channels: int, kernel_size: int = 5) -> SPPF:
    hidden_channels = in_channels // 2
    return SPPF(
        _create_conv(in_channels, hidden_channels),
        _create_conv(4 * hidden_channels, out_channels),
        nn.MaxPool2d(kernel_size, stride=1, padding=kernel_size // 2),
    )


def _create_head(
    channels: list[int],
    strides: list[int],
    anchors: Tensor,
    class_count: int,
    prototype_branch: PrototypeBranch,
) -> AnchorHead:
    """`channels` and `strides` are per level. `anchors` [levels, anchors, 2] are in grid cells."""
    coefficient_count = prototype_branch.output_conv.conv.out_channels
    anchor_count = anchors.shape[1]
    column_count = _FIRST_CLASS_COLUMN + class_count + coefficient_count
    convs = [nn.Conv2d(in_channels, anchor_count * column_count, 1) for in_channels in channels]
    class_columns = slice(_FIRST_CLASS_COLUMN, _FIRST_CLASS_COLUMN + class_count)
    for conv, stride in zip(convs, strides, strict=True):
        # Without these priors, the first steps would only learn that most cells are empty.
        bias = cast(Tensor, conv.bias).data.view(anchor_count, -1)
        cell_count = (_PRIOR_IMAGE_SIDE_PIXELS / stride) ** 2
        bias[:, OBJECTNESS_COLUMN] += math.log(_PRIOR_OBJECT_COUNT / cell_count)
        bias[:, class_columns] -= math.log(max(class_count - 1, 1))
    return AnchorHead(
        nn.ModuleList(convs), prototype_branch, anchors, strides, class_count, coefficient_count
    )
