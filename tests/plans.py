"""A case's plans, forward and backward, with no framework and no memory behind them."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

from xnorm import _ops, _plan, _program, _request
from xnorm._dtypes import ITEMSIZE, number_dtype
from xnorm._options import Routing
from xnorm._passes import passes
from xnorm._plan import Layout
from xnorm._program import checks, gradients
from xnorm._tuning import Device

DEVICES = {
    "sm_75": Device("cuda", 75, 40, 64 * 1024),
    "sm_80": Device("cuda", 80, 108, 163 * 1024),
    "sm_86": Device("cuda", 86, 82, 99 * 1024),
    "sm_90": Device("cuda", 90, 132, 227 * 1024),
    "sm_100": Device("cuda", 100, 148, 227 * 1024),
    "sm_120": Device("cuda", 120, 170, 99 * 1024),
    "gfx942": Device("hip", "gfx942", 304, 64 * 1024),
}
LAYOUTS = checks.Framework(lambda a: checks.Facts(a.shape, a.dtype, None), lambda dtype: None)


@dataclass
class Call:
    """It stands for a case, for the ops and options that the matrix lacks."""

    op: str
    arrays: dict  # each one's shape and dtype, by its keyword. A routing's are those of its places
    options: dict = field(default_factory=dict)

    frozen = ()

    @property
    def dtypes(self):
        return {name: dtype for name, (_, dtype) in self.arrays.items()}

    @property
    def width(self):
        return self.shape(next(iter(self.arrays)))[-1]

    def shape(self, name):
        return self.arrays[name][0]

    def keywords(self, given):
        routing = {"routing": Routing(None, None, given["routing"])} if "routing" in given else {}
        return given | routing | self.options


def planned(case, device):
    """Each plan, with its sizes."""
    op = _request.Op(getattr(_ops, case.op), {})
    # A `Layout` is a tuple, and would be taken for a pair of arrays.
    given = {name: SimpleNamespace(shape=case.shape(name), dtype=d) for name, d in case.dtypes.items()}
    keywords = dict.fromkeys(op.positional) | case.keywords(given)
    inputs, _ = _request.gather(op, (), keywords)
    program = _request.Request(op, (), keywords).program(LAYOUTS, inputs)
    arrays = {name: Layout(getattr(a, "shape", ()), number_dtype(a) or a.dtype) for name, a in inputs.items()}

    def sized(job, names):
        plan = _plan.plan(job, {name: arrays[name] for name in names}, device)
        return plan, _plan.size(plan, [arrays[name].shape for name in names], [None] * len(names))

    found = []
    for part in passes(program, case.width):
        forward, names = _program.forward_job(part, for_backward=True), [*part.inputs]
        found.append(sized(forward, names))
        outputs = _plan.fresh_outputs(forward, _program.shapes_of({name: arrays[name] for name in names}))
        trains = "quant" not in keywords and part.carriers
        if trains and (steps := part.steps[0].adjoint(arrays[part.lead].dtype)):
            adjoint = _program.Program(*steps)
            arrays[adjoint.lead] = outputs["y"]
            found.append(sized(_program.forward_job(adjoint, for_backward=False), [*adjoint.inputs]))
        elif trains:
            frozen = ("residual", "cos", "sin", *case.frozen)  # no kernel makes a table's gradient
            wanted = {n: arrays[n].dtype for n in names if n in part.differentiable and n not in frozen}
            incoming = {f"d_{name}": outputs[name] for name in part.carriers}
            arrays |= outputs | incoming
            found.append(
                sized(_program.backward_job(part, wanted), [*gradients.kept(part, wanted), *incoming])
            )
        arrays["x"] = outputs["y"]
    return found


def plans(case, device):
    return [plan for plan, _ in planned(case, device)]


def kernels(case, device):
    return [launch.kernel for plan in plans(case, device) for launch in plan.launches]


def nbytes(plan, sizes):
    """Of each array that a plan allocates."""
    return {name: math.prod(shape) * ITEMSIZE[plan.dtypes[name]] for name, shape, _ in sizes.allocations}
