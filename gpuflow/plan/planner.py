"""From a program to a checked plan."""

from __future__ import annotations

from dataclasses import replace

from gpuflow import garbage, ops
from gpuflow.errors import OutOfMemoryError, format_bytes, notice
from gpuflow.plan import checker, memory, scheduler
from gpuflow.plan.model import Plan
from gpuflow.plan.options import Options
from gpuflow.tensor import Access, Buffer

#: Where an item may skip every model: the most in flight, and what they and their copies of weights may take.
_SKIPPING_ITEMS, _SKIPPING_BYTES = 12, 2**29


@garbage.collection_paused()
def make_plan(program: ops.Program, options: Options) -> Plan:
    options = options.resolved()
    program = program if options.allows("fuse") else program.unfused
    uploads, downloads, kept = _transfers(program, options)
    # Capturing what runs once would cost more than it saves.
    once = replace(options, graph=False, in_flight=1, outputs_on="host")
    setup = make_plan(program.setup, once) if program.setup else None
    kept |= dict.fromkeys(it for it in (setup.layout.places if setup else ()) if it.role == "state")
    schedule, timeline = scheduler.schedule([*uploads, *program.ops, *downloads], options, program.target)
    layout = memory.lay_out(schedule.steps, timeline, kept, not options.serial, options.guard)
    plan = Plan(
        program, options, schedule, layout, 1, setup and replace(setup, layout=setup.layout.on(layout))
    )
    plan = replace(plan, in_flight=options.in_flight or options.preferred_in_flight or _depth(plan))
    checker.check(plan)
    return plan


def _transfers(
    program: ops.Program, options: Options
) -> tuple[list[ops.Op], list[ops.Op], dict[Buffer, None]]:
    """The host fills and reads an item's own host buffers in place; the rest need a transfer."""
    buffers = (endpoint.region.buffer for endpoint in program.endpoints.values())
    kept = dict.fromkeys(buffer for buffer in buffers if buffer.role == "state" or not buffer.nbytes)
    uploads: list[ops.Op] = []
    downloads: list[ops.Op] = []
    for name in program.fed:
        region = program.endpoints[name].storage
        if region.buffer.on_host or not region.size:
            kept[region.buffer] = None
        else:
            uses = (ops.Use(region, Access.WRITE),)
            uploads.append(ops.Upload(name=f"upload {name}", uses=uses, port=name, region=region))
    for name in program.fetched:
        region = program.endpoints[name].storage
        on_device = options.outputs_on == "device" and name not in program.for_host
        if not region.size or (region.buffer.on_host and region.buffer.role != "state" and not on_device):
            kept[region.buffer] = None
        else:
            size = None if on_device or region.buffer.on_host else program.endpoints[name].corner
            corner = program.endpoints[size].region if size else None
            corner = None if corner and corner.buffer.memory == "host" else corner
            reads = tuple(ops.Use(it, Access.READ) for it in (region, corner) if it)
            download = ops.Download(
                name=f"download {name}",
                uses=reads,
                port=name,
                region=region,
                on_device=on_device,
                corner=corner,
            )
            downloads.append(download)
    return uploads, downloads, kept


def _depth(plan: Plan) -> int:
    """One item being staged, and one each in upload, compute and download; fewer where each costs much."""
    item_bytes = plan.layout.bytes_in("device", "managed", "pinned", "host", state=False)
    models = plan.program.find(ops.Infer)
    depth = 2 if item_bytes > 2**31 else 3 if item_bytes > 2**28 or models else 4
    branches = (it for it in plan.schedule.steps if isinstance(it.op, ops.Branch) and not it.op.node)
    if models and set(ops.flatten(it.op for it in branches if it.method.capturable)).issuperset(models):
        # Results come in order, so the items that skip the models queue up behind one that does not.
        weights = sum(op.weight_bytes for op in models)
        return max(depth, min(_SKIPPING_ITEMS, _SKIPPING_BYTES // (item_bytes + weights)))
    return depth


def fit(plan: Plan, spaces: tuple[str, ...], free_bytes: int, fixed: bool) -> Plan:
    """The plan with as many of its items in flight as ``free_bytes`` hold of the memory in ``spaces``."""
    state, item = (plan.layout.bytes_in(*spaces, state=state) for state in (True, False))
    depth = plan.in_flight
    while state + depth * item > free_bytes and depth > 1 and not fixed:
        depth -= 1
    if state + depth * item <= free_bytes:
        if depth < plan.in_flight:
            notice(
                f"{format_bytes(free_bytes)} are free, enough for {depth} of {plan.in_flight} items in flight"
            )
        return replace(plan, in_flight=depth)

    buffers = [buffer for buffer, (arena, _) in plan.layout.places.items() if arena.space in spaces]
    buffers = sorted(buffers, key=lambda buffer: -buffer.nbytes)[:5]
    largest = ", ".join(f"{buffer.name} ({format_bytes(buffer.nbytes)})" for buffer in buffers)
    items = f"{depth} items in flight (fewer need less)" if depth > 1 else "one item in flight"
    raise OutOfMemoryError(
        f"out of {'host' if 'host' in spaces else 'GPU'} memory: the pipeline needs "
        f"{format_bytes(state + depth * item)} with {items}, and {format_bytes(free_bytes)} are free. "
        f"The largest buffers: {largest}",
        buffers[0].location,
    )
