"""From a job and its arrays to launches. A plan is plain data: the frontends only carry it out.

form      what a plan depends on of the arrays: dtypes, alignment and the pattern of their axes
launches  form → plan, by a `planner`
forward   which kernels a forward pass takes, in which order, on which arrays; `backward` likewise
sizes     plan + the arrays' sizes and strides → the integers of each launch
records   what a plan is made of

Only the last stage sees the number of rows, so a new one plans and compiles nothing.
"""

from xnorm._plan.form import Layout, dense_strides, fresh_outputs
from xnorm._plan.launches import plan
from xnorm._plan.records import Kernel, Launch, Plan, Slot
from xnorm._plan.sizes import Sizes, size

__all__ = [
    "Kernel",
    "Launch",
    "Layout",
    "Plan",
    "Sizes",
    "Slot",
    "dense_strides",
    "fresh_outputs",
    "plan",
    "size",
]
