"""Makes any exported graph quicker. Each rewrite keeps its results, but for the order of roundings."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from gpuflow.engines.torch.aliases import Aliases
from gpuflow.engines.torch.graph import (
    Graph,
    arguments,
    constant_of,
    example,
    is_opaque,
    name_of,
    only_user,
    set_argument,
)

aten = torch.ops.aten
GEOMETRY = ("stride", "padding", "dilation", "groups")
_PURE_FORMS = {
    aten.add_.Tensor: aten.add.Tensor, aten.mul_.Tensor: aten.mul.Tensor,
    aten.relu_.default: aten.relu.default,
}  # fmt: skip
_MAKE_NEW_TENSORS = ("conv2d", "linear", "batch_norm", "add", "mul")
_TOKEN_BY_TOKEN = ("linear", "layer_norm", "add", "mul", "gelu", "relu", "silu", "tanh")
_SEE_STRIDES = ("as_strided", "as_strided_", "as_strided_scatter", "resize_", "sym_stride", "view_as_complex")


def use_one_spelling(graph: Graph) -> None:
    """So that the other rewrites need to know only one."""
    for node in graph.calls():
        if node.target is aten.convolution.default and len(node.args[3]) == 2 and not node.args[6]:
            node.target, node.args = aten.conv2d.default, (*node.args[:6], node.args[8])
        elif name_of(node) == "_native_batch_norm_legit_no_training":
            user: Any = only_user(node)
            if user is not None and user.target is operator.getitem and user.args[1] == 0:
                node.target, node.args = (
                    aten.batch_norm.default,
                    (*node.args[:5], False, *node.args[5:], True),
                )
                node.meta["val"] = example(user)
                graph.replace(user, node)
        elif node.target in _PURE_FORMS and name_of(written := node.args[0]) in _MAKE_NEW_TENSORS:
            dtypes = {getattr(example(it), "dtype", None) for it in (node, *node.all_input_nodes)}
            if len(written.users) == 1 and len(dtypes) == 1:
                node.target = _PURE_FORMS[node.target]


def drop_idle_masks(graph: Graph) -> None:
    """Under export, transformers makes a mask that hides nothing. The quick kernels take none."""
    for node in graph.calls("scaled_dot_product_attention"):
        mask = arguments(node)["attn_mask"]
        while name_of(mask) == "expand":
            mask = mask.args[0]
        values = constant_of(mask)
        if values is not None and (values.all() if values.dtype == torch.bool else not values.any()):
            set_argument(node, "attn_mask", None)
    graph.drop_unused()


def fold_scales(graph: Graph) -> None:
    """A batch norm, or a factor or term for each channel, goes into the weights of the layer before it."""
    for layer in graph.calls("conv2d", "linear"):
        while (
            (weights := weights_of(layer)) and (user := only_user(layer)) and (step := _affine(layer, user))
        ):
            (weight, bias), (scale, shift) = weights, step
            exact = weight.double() * scale.reshape(-1, *[1] * (weight.ndim - 1))
            bias = ((0 if bias is None else bias.double()) * scale + shift).to(weight.dtype)
            # Too small a factor would leave half-precision weights with no digits.
            lost = (exact.to(weight.dtype).double() - exact).norm() / exact.norm()
            if not (lost <= torch.finfo(weight.dtype).eps and bias.isfinite().all()):
                break
            set_argument(layer, "weight", graph.constant(exact.to(weight.dtype)))
            set_argument(layer, "bias", graph.constant(bias))
            graph.replace(user, layer)
    graph.drop_unused()


def weights_of(layer: Node) -> tuple[Any, Any] | None:
    """The weight and the bias, if they are constants."""
    given = arguments(layer)
    weight, bias = constant_of(given["weight"]), constant_of(given["bias"])
    if weight is None or weight.ndim < 2 or not weight.is_floating_point():
        return None
    return (weight, bias) if bias is not None or given["bias"] is None else None


def _affine(layer: Node, user: Node) -> tuple[Any, Any] | None:
    """The factors and terms by which ``user`` changes each channel, if that is all that it does."""
    result, after = example(layer), 2 * (name_of(layer) == "conv2d")
    others = [constant_of(it) for it in user.all_input_nodes if it is not layer]
    if not others or any(it is None for it in others) or result is None:
        return None
    if getattr(example(user), "dtype", None) != result.dtype:
        return None
    channels = len(constant_of(arguments(layer)["weight"]))
    ones = torch.ones(channels, dtype=torch.float64)
    if user.target is aten.batch_norm.default and result.ndim == after + 2:
        given = arguments(user)
        if given["training"]:
            return None
        gain, shift, mean, variance = (
            ones * default if given[name] is None else constant_of(given[name]).double()
            for name, default in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1))
        )
        scale = gain / (variance + given["eps"]).sqrt()
        return scale, shift - mean * scale
    if user.target not in (aten.mul.Tensor, aten.add.Tensor) or user.kwargs or others[0].ndim > result.ndim:
        return None
    if others[0].numel() != channels or others[0].shape[-after - 1 :] != (channels, *[1] * after):
        return None
    values = others[0].double().flatten()
    return (values, 0 * ones) if user.target is aten.mul.Tensor else (ones, values)


def free_the_layout(graph: Graph) -> bool:
    """Lets every ``view`` copy where it must. False if the results could then depend on the layout."""
    aliases = Aliases(graph.fx)
    for node in graph.calls():
        if name_of(node) in _SEE_STRIDES or node.target is aten.view.dtype or is_opaque(node):
            return False
        may_copy = ("view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "contiguous", "to")
        if name_of(node) in may_copy and aliases.is_written_after(node, node):
            return False
    for node in graph.calls("view", "_unsafe_view", "view_as"):
        node.target = aten.reshape_as.default if name_of(node) == "view_as" else aten.reshape.default
    return True


def select_early(graph: Graph) -> None:
    """Where only one token is pooled, the steps that treat each token by itself are taken for that alone."""
    aliases = Aliases(graph.fx)
    for node in reversed(list(graph.calls(*_TOKEN_BY_TOKEN))):
        picks = {it.args[1:] if it.target is aten.select.int else None for it in node.users}
        if len(picks) != 1 or not (pick := picks.pop()) or pick[0] != 1 or not isinstance(pick[1], int):
            continue
        if getattr(example(node), "ndim", 0) != 3 or any(
            map(aliases.is_written, (node, *node.all_input_nodes))
        ):
            continue
        if name_of(node) == "layer_norm" and len(node.args[1]) != 1:
            continue
        # Any other operand must be the same for every token.
        by_token = [it for it in node.all_input_nodes if sizes_of(it)[:-1] == sizes_of(node)[:-1]]
        others = () if name_of(node) == "linear" else set(node.all_input_nodes) - set(by_token)
        if not by_token or any(len(sizes_of(it)) > 1 for it in others):
            continue
        for operand in by_token:
            node.replace_input_with(operand, one := graph.add(node, aten.select.int, operand, *pick))
            one.meta["val"] = example(operand)[:, 0]
            aliases.share(one, operand)
        for user in list(node.users):
            node.meta["val"] = example(user)
            graph.replace(user, node)


def sizes_of(node: Node) -> list[str]:
    """As text, since comparing symbols would add guards."""
    return list(map(str, getattr(example(node), "shape", ())))


def multiply_patches(graph: Graph) -> None:
    """A convolution of a picture's patches is one matrix product, which is quicker with so few channels."""
    for node in graph.calls("conv2d"):
        if node.target is not aten.conv2d.default or not (weights := weights_of(node)):
            continue
        given, (weight, _) = arguments(node), weights
        height, width = sides = list(weight.shape[2:])
        is_tiling = [both_sides(given[it]) for it in GEOMETRY[:3]] == [sides, [0, 0], [1, 1]] and height > 1
        if is_tiling and given["groups"] == 1 and weight.shape[1] <= 4 and example(node).ndim == 4:
            rows = graph.add(node, aten.unfold.default, given["input"], 2, height, height)
            patches = graph.add(node, aten.unfold.default, rows, 3, width, width)
            patches = graph.add(node, aten.permute.default, patches, [0, 2, 3, 1, 4, 5])
            patches = graph.add(node, aten.flatten.using_ints, patches, 3)
            matrix = graph.constant(weight.flatten(1))
            product = graph.add(node, aten.linear.default, patches, matrix, given["bias"])
            graph.replace(node, graph.add(node, aten.permute.default, product, [0, 3, 1, 2], like=node))


def both_sides(sizes: Any) -> list[int]:
    return (list(sizes) * 2)[:2]


def merge_projections(graph: Graph) -> None:
    """Attention's queries, keys and values come from one product."""
    aliases = Aliases(graph.fx)
    for first in graph.calls("linear"):
        source = first.args[0]
        layers = sorted(it for it in source.users if name_of(it) == "linear" and it.args[0] is source)
        weights = [
            found for it in layers if (found := weights_of(it)) and name_of(only_user(it)) == "reshape"
        ]
        if not len(layers) == len(weights) == 3 or aliases.is_written(source):
            continue
        weight = torch.cat([it for it, _ in weights])
        bias = torch.cat([own.new_zeros(len(own)) if it is None else it for own, it in weights])
        product = graph.add(layers[0], aten.linear.default, source, *map(graph.constant, (weight, bias)))
        start = 0
        for layer, (own, _) in zip(layers, weights, strict=True):
            part = graph.add(layer, aten.slice.Tensor, product, -1, start, start + len(own), like=layer)
            aliases.share(part, layer)
            graph.replace(layer, part)
            start += len(own)


def put_channels_last(graph: Graph) -> None:
    """A convolution's result takes the layout of its weights, and what follows keeps it."""
    for node in graph.calls("conv2d", "conv_transpose2d"):
        if (weight := constant_of(node.args[1])) is not None and weight.ndim == 4:
            node.args[1].meta["constant"] = weight.to(memory_format=torch.channels_last)
