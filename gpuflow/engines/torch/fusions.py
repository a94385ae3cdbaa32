"""Steps of an exported graph that a GPU takes in one kernel."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from gpuflow.engines.torch import norms
from gpuflow.engines.torch.aliases import Aliases
from gpuflow.engines.torch.graph import Graph, arguments, constant_of, example, only_user, set_argument
from gpuflow.engines.torch.rewrites import GEOMETRY, both_sides, sizes_of, weights_of

aten = torch.ops.aten


def fuse_activations(graph: Graph) -> None:
    """cuDNN adds the bias and the residual, and rectifies, in the time that it takes to convolve."""
    aliases = Aliases(graph.fx)

    def fusable(node: Any, user: Node) -> bool:
        if getattr(node, "target", None) is not aten.conv2d.default or only_user(node) is not user:
            return False
        if not (weights := weights_of(node)) or aliases.is_written(node.args[0]) or example(node).ndim != 4:
            return False
        # With groups, cuDNN's fused kernels are many times slower.
        is_plain = arguments(node)["groups"] == 1 and len(weights[0]) % 8 == 0
        return is_plain and weights[0].dtype == example(user).dtype in norms.TYPES

    for relu in graph.calls("relu"):
        layer, residual = relu.args[0], None
        if layer.target is aten.add.Tensor and only_user(layer) is relu and not layer.kwargs:
            total = layer
            layer, residual = sorted(total.args, key=lambda it: not fusable(it, total))
            shapes = {str(getattr(example(it), "shape", None)) for it in (layer, residual)}
            if len(shapes) > 1 or layer is residual or not fusable(layer, total):
                continue
            if example(residual).dtype != example(layer).dtype or aliases.is_written(residual):
                continue
        elif not fusable(layer, relu):
            continue
        given, bias = arguments(layer), _bias(layer)
        if residual is not None and fusable(residual, total):
            bias = (bias.double() + _bias(residual).double()).to(bias.dtype)
            set_argument(residual, "bias", None)
        operands = given["input"], given["weight"], *(() if residual is None else (residual, 1))
        target = aten.cudnn_convolution_relu if residual is None else aten.cudnn_convolution_add_relu
        geometry = *(both_sides(given[it]) for it in GEOMETRY[:3]), given["groups"]
        fused = graph.add(relu, target.default, *operands, graph.constant(bias), *geometry, like=relu)
        aliases.share(fused, relu)
        graph.replace(relu, fused)
    graph.drop_unused()


def _bias(layer: Node) -> Any:
    weight, bias = (constant_of(arguments(layer)[name]) for name in ("weight", "bias"))
    return weight.new_zeros(len(weight)) if bias is None else bias


def fuse_norms(graph: Graph) -> None:
    """A layer norm, with the addition of the residual before it."""
    aliases = Aliases(graph.fx)
    for norm in graph.calls("layer_norm"):
        given = arguments(norm)
        x, gain, shift = given["input"], constant_of(given["weight"]), constant_of(given["bias"])
        if (
            gain is None
            or shift is None
            or gain.ndim != 1
            or len(gain) % 4
            or not 0 < len(gain) <= norms.MOST_WIDTH
        ):
            continue
        if not getattr(example(x), "dtype", None) == gain.dtype == shift.dtype in norms.TYPES:
            continue
        operands = x.args if x.target is aten.add.Tensor and not x.kwargs else ()
        adds = operands and all(
            sizes_of(it) == sizes_of(x) and example(it).dtype == gain.dtype for it in operands
        )
        adds = adds and not aliases.is_written(x)
        place, settings = x if adds else norm, (given["weight"], given["bias"], given["eps"])
        keeps_sum = bool(adds) and len(x.users) > 1
        fused = graph.add(place, norms.layer_norm, *(operands if adds else (x, None)), *settings, keeps_sum)
        for position, old in [(1, norm), (0, x)][: 1 + keeps_sum]:
            aliases.share(new := graph.add(place, operator.getitem, fused, position, like=old), old)
            graph.replace(old, new)
    graph.drop_unused()
