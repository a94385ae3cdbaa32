"""What to try, once the cause of a pipeline's rate is known."""

from __future__ import annotations

import math
from typing import assert_never

from gpuflow import ops
from gpuflow.plan.model import Plan
from gpuflow.tools.profile.model import Profile, Row


def advice_on(profile: Profile, bound: str, phase: str, row: Row | None) -> list[str]:
    """The cause is the step in ``row``, or else a phase of the host."""
    if row:
        return _advice_on_step(profile, row)
    if bound == "input" and profile.decoding:
        clips = "Store smaller frames, in long clips with frequent keyframes, at which decoders split them."
        advice = [clips if profile.decoding.of_video else "Store smaller images."]
        if profile.backend == "cuda" and profile.decoding.on_gpu < 1:
            advice.insert(0, "The GPU decodes baseline JPEG, and 8-bit 4:2:0 video; store the rest as those.")
        return advice
    if bound == "input" and any(it.tokenizer for it in profile.plan.program.input_ports.values()):
        return ["Tokenising takes every core: run on more of them, or store the ids."]
    if bound == "input":
        return [
            "Store the input as .npy or raw files in the buffer's own dtype, so that nothing is decoded or "
            "converted, on a local disk.",
            "Read a narrower dtype, and widen it in a kernel.",
        ]
    if phase == "stage" and not profile.decoding:
        return ["From Python, pass arrays from gpuflow.pinned_empty, which need no staging."]
    if phase == "collect":
        return ["Return less, or keep the results on the GPU with outputs_on='device'."]
    more = "a larger batch" if profile.plan.program.batch else "'batch: true'"
    advice = [f"Give each item more work: larger buffers, or {more}."]
    calls = [
        row.name for row in profile.rows() if row.step.op.kind == "call" and not row.step.method.capturable
    ]
    if profile.backend == "cuda" and not profile.plan.options.graph:
        advice.insert(0, "Use CUDA graphs: leave out --no-graph and --serial.")
    elif calls:
        advice.insert(0, f"If '{calls[0]}' queues the same GPU work each time, give it 'capture: true'.")
    return advice


def _advice_on_step(profile: Profile, row: Row) -> list[str]:
    op, resource = row.step.op, row.resource
    if isinstance(op, ops.Call) and resource == "host":
        return [f"Make '{op.name}' a kernel, or a call with 'arrays: cupy' or 'arrays: torch'."]
    if row.step.method.blocking and row.step.method.why:
        return [f"The host waits for '{op.name}', because {row.step.method.why}."]
    if row.step.method.blocking:
        return [f"The host waits for '{op.name}'; use 'memory: pinned' in place of 'memory: host'."]
    if row.arrival and row.arrival.on_gpu:
        return ["Make the input's buffer no larger than its images need, and of uint8."]
    if resource == "upload":
        return [
            "Send fewer bytes: upload a narrower dtype and widen it in a kernel.",
            "Give data that is the same for every item an 'init' and leave it out of 'inputs'.",
        ]
    if resource == "download":
        return [
            "Bring back fewer bytes: reduce, crop or narrow the result in a kernel.",
            "List a running total in 'final', or keep results on the GPU with outputs_on='device'.",
        ]
    match op:
        case ops.Generated():
            return [
                "Store narrower dtypes, and leave values that no other node needs out of 'outputs'.",
                f"Its last statement is at {op.location}; in Nsight Compute it is {op.kernel.function}.",
            ]
        case ops.Library():
            return ["Use float16 matrices, or FFT lengths whose factors are 2, 3, 5 and 7."]
        case ops.Launch():
            return _advice_on_kernel(profile, op)
        case ops.Infer():
            return _advice_on_model(profile, op)
        case ops.Repeat() | ops.Branch():
            inside = [other for other in profile.rows() if other.loop == op.name and not other.step.bodies]
            why = row.step.method.why * (profile.backend == "cuda")
            advice = [f"The host drives '{op.name}', because {why}."] * bool(why)
            if slowest := max(inside, key=lambda other: other.cost.time, default=None):
                whole = "the loop" if isinstance(op, ops.Repeat) else "the branch"
                advice += [f"Most of {whole} is '{slowest.name}'.", *_advice_on_step(profile, slowest)]
            return advice
        case ops.Call():
            return [f"See which kernels '{op.name}' runs, with --nsys."]
        case ops.Copy() | ops.Fill() | ops.Upload() | ops.Download():
            return [f"Let the kernels use the region where it is, in place of '{op.name}'."]
    assert_never(op)


def _advice_on_model(profile: Profile, op: ops.Infer) -> list[str]:
    request, advice = op.request, []
    if profile.backend == "cuda" and profile.engines.get(op.node or op.name, "").startswith("onnxruntime"):
        advice.append("Try TensorRT, which is often faster: install the extra 'tensorrt'.")
    if profile.backend == "cuda" and any(dtype == "float32" for _, dtype in request.inputs.values()):
        advice.append(
            "Give the option 'dtype: float16'." if request.source else f"Export {request.name} in float16."
        )
    if profile.engines.get(op.node or op.name, "").startswith("torch") and "compile" not in request.options:
        advice.append("Try the option 'compile: true'.")
    if profile.plan.program.batch:
        advice.append("Try a larger batch.")
    return [*advice, "Take a smaller model, or give it a smaller input."]


def _advice_on_kernel(profile: Profile, op: ops.Launch) -> list[str]:
    threads, blocks, sm_count = math.prod(op.block), math.prod(op.grid), profile.plan.program.target.sm_count
    advice = []
    if threads < 64 or threads % 32:
        advice.append(f"A block of {threads} threads leaves much of the GPU idle; try 128 or 256.")
    if blocks < sm_count and profile.backend == "cuda":
        advice.append(f"Its {blocks} blocks cannot fill {sm_count} SMs; split the work more finely.")
    if op.block_candidates or op.define_candidates:
        advice.append("Run gpuflow tune.")
    else:
        advice.append("List candidates, as in 'tune: {block: [[128], [256], [512]]}', and run gpuflow tune.")
    return [*advice, f"Look inside '{op.name}' with Nsight Compute."]


def why_in_turns(plan: Plan, busy: float) -> str:
    """Why nothing is busy all the time."""
    opening = f"Even that is busy only {busy:.0%} of the time, so the steps take turns"
    if plan.in_flight == 1:
        return f"{opening}: one item is in flight. Try --in-flight 4."
    if blocking := [step.op.name for step in plan.schedule.walk() if step.method.blocking]:
        return f"{opening}: the host waits at '{blocking[0]}', and queues nothing meanwhile."
    for step in plan.schedule.steps:
        for reasons in step.carried_needs.values():
            return f"{opening}: '{step.op.name}' waits for the item before ({reasons[0]})."
    return f"{opening}, or are too short to hide the gaps between them. Try more work for each item."
