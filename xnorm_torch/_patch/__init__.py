"""`patch`: recognise a model's norms, ropes and activations by what they compute, and swap them.

walk        visits the modules, then commits all swaps or none
selection   `include` and `exclude`
norms, glus modules that are swapped whole: trace, ask `xnorm._recognise` for the program, confirm on probes
trial       runs one module's forward once, under chosen conditions
standin     the `self` of such a run, so that the real module is never touched
tracer      translates the ops of a run into the recogniser's expressions
dtypes      the output dtype of a norm for each mix of inputs, worked out ahead of any call
swaps       what a patched forward runs
fused       the program that a swap calls
callers     modules that keep their own forward, and get our rope or a modulated norm inside it
functions   reads a function's code, and copies it
ropes       recognises a function as a rope, from a `recording` of its ops
rope_calls  what a forward calls in that function's place
pending     a norm that waits for the steps after it, where `uses` has proved that they come
experts     selects our implementation for the experts of transformers
first_swaps the swaps in pickles from the first release
install     puts a swap on a module and takes it off
unpatched   the way back from a patched module to its own class
reasons     what is said of a module that was left
report      what the user gets back
internals   the private attributes of other libraries that all this needs
"""

from .walk import patch

__all__ = ["patch"]
