"""What both frontends' bridges share: moving arrays between PyTorch and JAX, in both directions.

The core imports neither framework, so a frontend passes the two modules to `connect`.
"""

from xnorm._interop.handover import Bridge, connect

__all__ = ["Bridge", "connect"]
