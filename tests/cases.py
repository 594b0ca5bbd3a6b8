"""The case matrix: op × options × dtypes × shapes × layouts, sampled so that every pair of choices meets."""

import random
from dataclasses import dataclass, field

import xnorm
from tests.sampling import draw, pairwise

FLOATS = ("bfloat16", "float32", "float16")
NORMS = ("rms_norm", "layer_norm", "rms_norm_gated", "layer_norm_gated", "add_rms_norm", "add_layer_norm")
GLUS = ("swiglu", "geglu")
OTHERS = ("l2_norm", "rope", "activation", "glu")
ACTIVATIONS = ("silu", "sigmoid", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2")
VECTORS = ("weight", "bias", "x_bias", "x_norm", "gate_bias", "up_bias", "smooth")
LAYOUTS = ("dense", "sliced", "two_strides", "transposed", "offset")
# The leading axes that a broadcast operand varies along, and a 1 if it does not vary along the columns.
SPREADS = ("vector", "first", "last", "all", "none", "first, 1", "last, 1", "all, 1", "none, 1")
BY_COLUMN = SPREADS[:5]


def broadcast_shape(spread, leading, width):
    axes, _, columns = spread.partition(", ")
    kept = {"first": [0], "last": [len(leading) - 1], "all": range(len(leading))}.get(axes, [])
    sizes = [size if axis in kept else 1 for axis, size in enumerate(leading)]
    return (*sizes * (axes != "vector"), 1 if columns else width)


@dataclass
class Case:
    op: str
    leading: tuple
    width: int
    dtypes: dict  # of each array that is present
    options: dict = field(
        default_factory=dict
    )  # the op's keywords, with `quant`, `rope` and `dropout` as dicts
    shared: tuple = ()  # vectors of the group's length
    spread: dict = field(default_factory=dict)  # of each broadcast operand, one of `SPREADS`
    layout: str = "dense"
    loss: tuple = ("y",)  # the outputs that get a gradient
    centre: float = 0.5  # of x
    seed: int = 0
    table_width: int = 0  # of a rope's `cos` and `sin`
    frozen: tuple = ()  # the arrays that get no gradient
    order: tuple = ()  # of the steps, for `test_programs`

    def shape(self, name):
        if name in self.spread:
            width = self.table_width if name in ("cos", "sin") else self.width
            return broadcast_shape(self.spread[name], self.leading, width)
        packed = name in ("gate", "x_bias") and "gate" in self.dtypes and "up" not in self.dtypes
        if name in VECTORS:
            return (self.options["group_size"] if name in self.shared else self.width * (1 + packed),)
        return (*self.leading, self.width * (1 + packed))

    @property
    def trained(self):
        """The arrays that get a gradient. None flows back through a quantised output."""
        frozen = [*self.frozen, "smooth"]
        if "quant" in self.options:
            frozen += ["weight", "bias", "scale", "shift", "cos", "sin"]
        return [name for name in self.dtypes if self.loss and name not in frozen]

    def keywords(self, arrays):
        """The op's arguments, with these arrays in their places."""
        required = ("weight", "z") * self.op.endswith("gated") + ("residual",) * self.op.startswith("add")
        given = dict.fromkeys(required) | arrays | self.options
        if "quant" in given:
            given["quant"] = xnorm.Quant(**given["quant"], smooth=given.pop("smooth", None))
        if "dropout" in given:
            given["dropout"] = xnorm.Dropout(**given["dropout"])
        if self.op == "rope":
            given.update(given.pop("rope"))
        elif "rope" in given:
            given["rope"] = xnorm.Rope(given.pop("cos"), given.pop("sin"), **given["rope"])
        for keyword, pair in (("modulation", ("scale", "shift")), ("x_bias", ("gate_bias", "up_bias"))):
            if given.keys() & pair:
                given[keyword] = tuple(given.pop(name, None) for name in pair)
        return given

    def __str__(self):
        quant = self.options.get("quant", {}).get("dtype")
        shape = "x".join(map(str, (*self.leading, self.width)))
        return "-".join(filter(None, (self.op, shape, self.layout, quant, str(self.seed))))


def case_of(op, leading, width, dtype="bfloat16", **fields):
    names = ("gate", "up") if op.endswith("glu") else ("x", *("weight", "bias") * (op in NORMS))
    names += ("z",) * op.endswith("gated") + ("residual",) * op.startswith("add")
    return Case(op, leading, width, dict.fromkeys(names, dtype), **fields)


# (width, the norm's group size, the scales' group size). They reach each kind of tiling.
NARROW = [
    (1, None, 1), (3, None, 3), (17, 1, 17), (64, None, 16), (128, 32, 32), (200, 50, 40), (320, None, 80),
    (768, 96, 128), (768, None, 96), (1100, None, 4), (2048, 1024, 128), (4097, None, 241), (5120, None, 128),
]  # fmt: skip
WIDE = [
    (12288, None, 128), (16384, None, 16384), (40000, None, 100), (49152, 96, 128), (65537, None, 65537),
    (73728, 36864, 36864), (140000, None, 70000), (278528, 139264, 139264),
]  # fmt: skip

NORM_CHOICES = {
    "op": NORMS,
    "dtype": FLOATS,
    "second": ("same", "same", "other", None),  # z or the residual
    "vectors": ("same", "float32"),
    "weight": ("full", "shared", None),
    "bias": ("full", "shared", None),
    "x_bias": (False, True),
    "weight_offset": (0.0, 1.0),
    "eps": (1e-6, 1e-2, 1.0),
    "out_dtype": (None, *FLOATS),
    "norm_before_gate": (True, False),
    "activation": ("silu", "sigmoid"),
    "residual_dtype": (None, "float32", "bfloat16"),
    "loss": (("y",), ("y", "residual_out"), ("residual_out",)),
    "layout": LAYOUTS,
}
STEP_CHOICES = {
    "x_scale": (None, *SPREADS),
    "x_norm": (None, "full", "shared"),
    "dropout": (None, 0.1, 0.5),
    "modulation": (None, ("scale", "shift"), ("scale",), ("shift",)),
    "rope": (None, "halves", "neighbours"),
}
DETAILS = {
    "modulated": BY_COLUMN,
    "per_pair": (False, True),
    "head": ("default", "smaller", "larger", "astride", "odd"),  # against the norm's group
    "turned": ("all", "half", "most"),  # of a head's columns
    "tables": BY_COLUMN,
    "table_dtype": ("same", "float32"),
    "learned": (False, True),
    "kind": ACTIVATIONS,
    "packing": ("two", "packed", "interleaved"),
    "alpha": (1.0, 1.702),
    "limit": (None, "before", "after"),
    "up_offset": (0.0, 1.0),
}
GLU_CHOICES = {
    "op": GLUS,
    "dtype": FLOATS,
    "second": ("same", "other", None),
    "approximate": ("none", "tanh"),
    "layout": LAYOUTS,
}
QUANT_CHOICES = {
    "quant": ("int8", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"),
    "scale": ("static", "row", "group"),
    **dict.fromkeys(
        ("smooth", "clamp", "min_scale", "power_of_two", "with_sum", "column_major"), (False, True)
    ),
}
LEADING = ((), (1,), (7,), (37,), (3, 5), (2, 3, 4))
FEW_LEADING = ((), (2,), (1, 1))


def head_size(relation, width, group):
    """A head that stands so to the norm's group, if the width has one."""
    group = group or width
    fits = {
        "default": lambda size: False,
        "smaller": lambda size: size < group and group % size == 0,
        "larger": lambda size: size > group and size % group == 0,
        "astride": lambda size: size % group and group % size,
        "odd": lambda size: size % 2,
    }[relation]
    sizes = [size for size in (*range(2, min(width, 1025)), width) if width % size == 0 and fits(size)]
    return min(sizes, key=lambda size: abs(size - 100), default=width if group == 1 else None)


def _add_rope(case, choice):
    group = case.options.get("group_size")
    given = head_size(choice["head"], case.width, group)
    head = given or group or case.width
    pairs = max(1, {"all": head // 2, "half": head // 4, "most": head // 2 - 1}[choice["turned"]])
    case.options["rope"] = {
        "interleaved": choice["rope"] == "neighbours",
        "per_pair": choice["per_pair"],
        "head_size": given,
    }
    case.table_width = pairs * (1 if choice["per_pair"] else 2)
    case.frozen = () if choice["learned"] else ("cos", "sin")
    for name in ("cos", "sin"):
        case.spread[name] = choice["tables"]
        case.dtypes[name] = choice["dtype"] if choice["table_dtype"] == "same" else "float32"


def _glu_options(choice):
    options = {"activation": choice["kind"], "up_offset": choice["up_offset"]}
    if choice["kind"] == "silu":
        options["alpha"] = choice["alpha"]
    if choice["limit"]:  # bf16 values land on it, and a sigmoid passes it
        options.update(
            limit=0.75 if choice["kind"] == "sigmoid" else 1.5, limit_after=choice["limit"] == "after"
        )
    return options | {"interleaved": choice["packing"] == "interleaved"}


def build(choice, seed):
    """The case that a choice from each list stands for. Choices that do not apply to its op are dropped."""
    op, dtype = choice["op"], choice["dtype"]
    width, group, quant_group = choice["size"]
    other = FLOATS[(FLOATS.index(dtype) + 1) % 3]
    second = {"same": dtype, "other": other, None: None}[choice["second"]]
    vector = dtype if choice.get("vectors") == "same" else "float32"
    dtypes, options, shared, spread, loss = {"x": dtype}, {}, (), {}, ("y",)
    if op in GLUS:
        dtypes = {"gate": dtype, "up": second}
        if op == "geglu":
            options["approximate"] = choice["approximate"]
    elif op == "glu":
        two = choice["packing"] == "two"
        dtypes, options = {"gate": dtype, "up": (second or dtype) if two else None}, _glu_options(choice)
        if choice["x_bias"]:
            dtypes.update(dict.fromkeys(("gate_bias", "up_bias") if two else ("x_bias",), vector))
    elif op == "activation":
        dtypes["x_bias"], options["kind"] = vector if choice["x_bias"] else None, choice["kind"]
    elif op == "l2_norm":
        options = {"eps": choice["eps"], "group_size": group}
    elif op in NORMS:
        vectors = [name for name in ("weight", "bias", "x_bias") if choice[name]]
        vectors += ["x_norm"] * bool(op.startswith("add") and choice.get("x_norm"))
        options = {name: choice[name] for name in ("weight_offset", "eps", "out_dtype")} | {
            "group_size": group
        }
        shared = tuple(name for name in vectors if group and choice[name] == "shared")
        spread = {name: choice[name] for name in STEP_CHOICES if choice.get(name) in SPREADS}
        spread.update(dict.fromkeys(choice.get("modulation") or (), choice.get("modulated")))
        dtypes.update(dict.fromkeys([*vectors, *spread], vector))
        if choice.get("dropout"):
            options["dropout"] = {"p": choice["dropout"], "seed": seed}
        if op.endswith("gated"):
            dtypes["z"] = second
            options.update(norm_before_gate=choice["norm_before_gate"], activation=choice["activation"])
        if op.startswith("add"):
            dtypes["residual"], options["residual_dtype"], loss = (
                second,
                choice["residual_dtype"],
                choice["loss"],
            )

    if "quant" in choice:
        quant = {"dtype": choice["quant"]}
        quant.update(
            {"static": {"scale": 0.013}, "row": {}, "group": {"group_size": quant_group}}[choice["scale"]]
        )
        extras = {
            "clamp": (-1.5, 2.25),
            "min_scale": 0.004,
            "power_of_two": True,
            "with_sum": True,
            "column_major": True,
        }
        options["quant"] = quant | {name: value for name, value in extras.items() if choice[name]}
        dtypes["smooth"] = "float32" if choice["smooth"] else None
        loss = ("residual_out",) if op.startswith("add") else ()
    dtypes = {name: dtype for name, dtype in dtypes.items() if dtype}
    leading = choice["leading"]
    if choice.get("trim") and width > 4096:  # enough for each program to loop, in the slow interpreter
        leading = tuple(min(size, 5 // len(leading) + (len(leading) > 2)) for size in leading)
    case = Case(op, leading, width, dtypes, options, shared, spread, choice["layout"], loss, seed=seed)
    if op == "rope" or (choice.get("rope") and "norm" in op and width > 1):
        _add_rope(case, choice)
    return case


def _matrix():
    narrow, wide = {"size": NARROW, "leading": LEADING}, {"size": WIDE, "leading": FEW_LEADING}
    quantised = NORM_CHOICES | GLU_CHOICES | QUANT_CHOICES | {"op": NORMS + GLUS}
    yield from pairwise(NORM_CHOICES | narrow)
    yield from pairwise(GLU_CHOICES | narrow | {"size": [*NARROW[::3], WIDE[2]], "leading": LEADING[::2]})
    yield from pairwise(quantised | narrow, ["op", "dtype", "layout", *QUANT_CHOICES])
    yield from pairwise(quantised | narrow, ["size", "scale"])
    # Wide rows are slow in the interpreter, so they meet only the choices that change their launches.
    yield from pairwise(NORM_CHOICES | wide | {"op": NORMS[1:5]}, ["size", "op"])
    yield from pairwise(quantised | wide, ["size", "scale"])
    # A broadcast operand meets each op, each rank, and each kind of tiling.
    stepped = NORM_CHOICES | {"x_scale": STEP_CHOICES["x_scale"], "op": NORMS[1:5]}
    yield from pairwise(
        stepped | narrow | {"leading": LEADING[::2] + LEADING[-1:]}, ["op", "leading", "x_scale"]
    )
    for sizes, leading in ((NARROW, (2, 3)), (WIDE[::2], (2, 1))):
        yield from (
            draw(stepped | {"size": [size], "leading": [leading]}, random.Random(size[0])) for size in sizes
        )


def _steps_matrix():
    """The other steps and ops. Few choices meet pairwise, to keep it short; `random_case` has the breadth."""
    every = NORM_CHOICES | STEP_CHOICES | DETAILS | {"size": NARROW[3:10], "leading": LEADING[2:]}
    every |= {"op": NORMS[2:], "loss": NORM_CHOICES["loss"][:2]}
    turning = {"rope": ("halves", "neighbours")}
    yield from pairwise(every, ["op", "x_norm", "dropout", "modulation", "rope"])
    yield from pairwise(
        every | turning | {"op": ("rope", "l2_norm", "layer_norm"), "size": [NARROW[5], NARROW[7]]},
        ["op", "rope", "per_pair", "head", "turned", "learned"],
    )
    yield from pairwise(every | {"op": ["glu"]}, ["packing", "x_bias", "limit", "up_offset"])

    together = turning | {"op": NORMS[4:], "x_norm": ("full", "shared"), "dropout": [0.1]}
    together |= {"modulation": [("scale", "shift")], "leading": [(2, 3)]}
    quantised, few = QUANT_CHOICES | {"quant": QUANT_CHOICES["quant"][:3]}, {"leading": [(2, 1)]}
    singles = [
        *({"op": [op], "kind": [kind]} for op in ("activation", "glu") for kind in ACTIVATIONS),
        *(together | {"size": [size]} for size in (*NARROW[:3], *NARROW[-3:])),
        *(together | few | {"size": [size]} for size in WIDE[::2]),
        *(few | {"op": [op], "size": [WIDE[2]], "x_bias": [True]} for op in OTHERS),
        few | turning | {"op": ["rms_norm"], "size": [WIDE[2]], "rope": ["halves"], "head": ["default"]},
        few | {"op": ["l2_norm"], "size": [WIDE[6]]},
        *(quantised | {"op": [op]} for op in OTHERS),
        *(quantised | together | {"scale": [scale]} for scale in QUANT_CHOICES["scale"]),
        quantised | together | few | {"size": [WIDE[2]], "scale": ["row"]},
        {"op": ["add_layer_norm"], "x_norm": ["full"], "dropout": [0.5], "loss": [("residual_out",)]},
    ]
    yield from (draw(every | single, random.Random(seed)) for seed, single in enumerate(singles))


MATRIX = [build(choice | {"trim": True}, seed) for seed, choice in enumerate(_matrix())]
MATRIX += [  # tilings that take a particular op at a particular width
    case_of("rms_norm", (9,), 448),
    case_of("layer_norm", (3,), 960),
    *(case_of("layer_norm", (3,), width) for width in (7001, 9001)),
    case_of("add_rms_norm", (3,), 10002),
    *(case_of("rms_norm_gated", (3,), width) for width in (1001, 8256, 11001, 12800)),
    case_of("rms_norm_gated", (3,), 12800, options={"norm_before_gate": False}),
    Case("rms_norm_gated", (3,), 15360, {"x": "bfloat16", "z": "bfloat16", "weight": "float32"}),
    Case("layer_norm", (5,), 896, {"x": "bfloat16", "weight": "float32", "bias": "float32"}),
]
MATRIX += [build(choice | {"trim": True}, seed) for seed, choice in enumerate(_steps_matrix(), 1000)]


def on_heads(op, leading, head, table_width=None, table_dtype="bfloat16", **rope):
    """Each row is a head, and the tables vary along the first axis alone."""
    tables = dict.fromkeys(("cos", "sin"), "first")
    case = case_of(op, leading, head, options={"rope": rope}, spread=tables, frozen=tuple(tables))
    case.dtypes |= dict.fromkeys(tables, table_dtype)
    case.table_width = table_width or head
    if op == "rms_norm":
        del case.dtypes["bias"]
    return case


MATRIX += [  # a thread's heads share their tables, and the last tile is not full
    on_heads("rms_norm", (7, 4), 128),
    on_heads("rms_norm", (7, 6), 64, 32, "float32", interleaved=True, per_pair=True),
    on_heads("rms_norm", (3, 12), 256, 64),
    on_heads("layer_norm", (5, 2), 112),
    on_heads("l2_norm", (5, 4), 128, interleaved=True),
    on_heads("rope", (9, 2), 80),
    on_heads("rope", (3, 8), 128, 64, per_pair=True),
]
MATRIX += [  # the backward pass reads its inputs again
    case_of("rms_norm_gated", (5,), 9224, "float32", options={"norm_before_gate": False}),
    case_of("add_layer_norm", (5,), 13320, "float32", loss=("y", "residual_out")),
    Case("rms_norm_gated", (3,), 22016, dict.fromkeys(("x", "z", "weight"), "bfloat16"), layout="sliced"),
    Case("rms_norm", (3,), 57344, {"x": "float16", "weight": "float16"}, {"group_size": 28672}),
]
MATRIX += [case_of("add_layer_norm", (5,), 4100)]  # many chunks of half vectors


def random_case(seed):
    """Any case at all, of any width."""
    rng = random.Random(seed)
    choice = draw(NORM_CHOICES | GLU_CHOICES | {"op": NORMS + GLUS}, rng)
    if rng.random() < 0.3:
        choice |= draw(QUANT_CHOICES | {"quant": QUANT_CHOICES["quant"][:3]}, rng)
    group = rng.choice((1, 2, 8, 16, 64)) * max(1, int(2 ** rng.uniform(-1, 11)))
    count = rng.choice((1, 1, 1, 2, 3, 8))
    width = group * count
    divisors = [d for d in (1, 5, 16, 24, 32, 128, group, width) if width % d == 0]
    rows = max(1, int(2 ** rng.uniform(0, 18)) // width)
    choice["size"] = (width, group if count > 1 else None, rng.choice(divisors))
    choice["leading"] = rng.choice(((rows,), (2, rows), (rows, 3)))
    if rng.random() < 0.5:
        choice["x_scale"] = rng.choice(STEP_CHOICES["x_scale"])
    choice |= draw(DETAILS, rng)
    if rng.random() < 0.6:
        choice = draw(STEP_CHOICES, rng) | choice
        if rng.random() < 0.4 and width > 1:
            choice["op"] = rng.choice(OTHERS)
    return build(choice, seed)
