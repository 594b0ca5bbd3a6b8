"""From a job and its arrays' layouts to launches. A plan is plain data: the frontends only carry it out."""

from xnorm._plan.launches import fresh_outputs, plan
from xnorm._plan.layout import dense_strides
from xnorm._plan.records import HOST, NUMBER, Device, Launch, Operand, Plan, Ref, Tiling

__all__ = [
    "HOST",
    "NUMBER",
    "Device",
    "Launch",
    "Operand",
    "Plan",
    "Ref",
    "Tiling",
    "dense_strides",
    "fresh_outputs",
    "plan",
]
