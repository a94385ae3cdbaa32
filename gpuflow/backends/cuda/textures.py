"""Texture objects. Each has storage of its own, which is copied from its region before the launch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpuflow import ops
from gpuflow.backends.cuda.copies import Copies
from gpuflow.backends.cuda.launching import Action, driver_action, in_order
from gpuflow.driver.api import call, check, cu
from gpuflow.tensor import DType, Tensor, align

#: No GPU asks more of a texture's address.
_ALIGNMENT = 512


def _format(dtype: DType) -> Any:
    name = {"float16": "HALF", "float32": "FLOAT"}.get(dtype.name)
    name = name or f"{'UNSIGNED' if dtype.kind == 'u' else 'SIGNED'}_INT{8 * dtype.itemsize}"
    return getattr(cu.CUarray_format, f"CU_AD_FORMAT_{name}")


def bind(texture: ops.Sampled, source: Tensor, copies: Copies) -> tuple[int, Action]:
    """The handle, and the action that refreshes its content."""
    settings, resource = texture.settings, cu.CUDA_RESOURCE_DESC()
    refresh = []
    if not source.contiguous:
        dense = Tensor.dense(copies.resources.allocate("device", source.nbytes), source.shape, source.dtype)
        refresh.append(replace(copies, programmatic=False).by_kernel(source, dense))
        source = dense
    refresh.append((_linear if texture.fetched else _array)(resource, source, settings, copies))
    sampler = cu.CUDA_TEXTURE_DESC()
    sampler.addressMode = [getattr(cu.CUaddress_mode, f"CU_TR_ADDRESS_MODE_{settings.address.upper()}")] * 3
    sampler.filterMode = getattr(cu.CUfilter_mode, f"CU_TR_FILTER_MODE_{settings.filter.upper()}")
    as_integers = source.dtype.kind in "iu" and settings.read == "element"
    sampler.flags = (
        cu.CU_TRSF_NORMALIZED_COORDINATES * settings.normalized | cu.CU_TRSF_READ_AS_INTEGER * as_integers
    )
    handle = copies.resources.own(call(cu.cuTexObjectCreate, resource, sampler, None), cu.cuTexObjectDestroy)
    return int(handle), in_order(refresh)


def _linear(resource: Any, source: Tensor, settings: ops.Sampler, copies: Copies) -> Action:
    address = align(copies.resources.allocate("device", source.nbytes + _ALIGNMENT), _ALIGNMENT)
    resource.resType = cu.CUresourcetype.CU_RESOURCE_TYPE_LINEAR
    linear = resource.res.linear
    linear.devPtr, linear.sizeInBytes = address, source.nbytes
    linear.format, linear.numChannels = _format(source.dtype), settings.channels
    return copies.linear(source, source._replace(address=address))


def _array(resource: Any, source: Tensor, settings: ops.Sampler, copies: Copies) -> Action:
    sizes = settings.sizes(source.shape)
    width, height, depth = (*reversed(sizes), 0, 0)[:3]
    shape = cu.CUDA_ARRAY3D_DESCRIPTOR()
    shape.Width, shape.Height, shape.Depth = width, height, depth
    shape.Format, shape.NumChannels = _format(source.dtype), settings.channels
    array = check(cu.cuArray3DCreate(shape), f"this GPU cannot make a texture of {list(sizes)}")
    resource.resType = cu.CUresourcetype.CU_RESOURCE_TYPE_ARRAY
    resource.res.array.hArray = copies.resources.own(array, cu.cuArrayDestroy)

    copy = cu.CUDA_MEMCPY3D()
    copy.srcMemoryType, copy.srcDevice = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED, source.address
    copy.dstMemoryType, copy.dstArray = cu.CUmemorytype.CU_MEMORYTYPE_ARRAY, array
    copy.WidthInBytes = copy.srcPitch = width * settings.channels * source.dtype.itemsize
    copy.Height = copy.srcHeight = height or 1
    copy.Depth = depth or 1
    return driver_action(cu.cuMemcpy3DAsync, copy, copies.stream)
