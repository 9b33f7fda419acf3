"""Ordinary problems, drawn by chance, each with the same job in NumPy, SciPy or PyTorch."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import torch
import torch.nn.functional as layers

import ukernel as uk

FLOATS = {"float32": 45, "float64": 45, "float16": 10}
REALS = {
    "float32": 30,
    "float64": 30,
    "int64": 15,
    "int32": 8,
    "uint8": 7,
    "float16": 4,
    "int16": 3,
    "int8": 3,
}
LAYOUTS = {"C": 40, "Fortran": 20, "permuted": 10, "part": 10, "every other": 10, "reversed": 10}
DATA = {"random": 60, "sorted": 10, "constant": 10, "with NaNs": 10, "mostly zeros": 10}


class Problem(NamedTuple):
    """`ours` and `theirs` each return a new array in C order. `scale` is that of a sum's terms."""

    family: str
    words: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    scale: float = 0.0


class Draws(random.Random):
    def __init__(self, seed: Any) -> None:
        super().__init__(seed)
        self.generator, self.words = np.random.default_rng(self.getrandbits(32)), []

    def among(self, weights: dict[str, int]) -> str:
        return self.choices(list(weights), list(weights.values()))[0]

    def between(self, low: float, high: float) -> int:
        """Evenly in the logarithm, and a power of two one time in five."""
        size = math.exp(self.uniform(math.log(low), math.log(high + 1)))
        return 2 ** round(math.log2(size)) if self.random() < 0.2 else int(size)

    def shape(self, ranks: tuple[int, ...] = (1, 2, 2, 2, 3, 3, 4)) -> tuple[int, ...]:
        size, shares = (
            self.between(1e4, 1e7),
            [self.uniform(0.15, 1) for _ in range(self.choice(ranks))],
        )
        lengths = [max(size ** (share / sum(shares)), 2) for share in shares]
        return tuple(2 ** round(math.log2(n)) if self.random() < 0.2 else round(n) for n in lengths)

    def array(
        self, shape: tuple[int, ...], dtype: str, layout: str = "", low: float = -4
    ) -> np.ndarray:
        layout, data = layout or self.among(LAYOUTS), self.among(DATA)
        self.words.append(f"{dtype}{list(shape)} {layout}, {data}")
        values = self.generator.random(shape, np.float32) * (4 - low) + low
        values = values if dtype in FLOATS else np.abs(values) * 2.5 + (low > 0)
        if data == "sorted":
            values = np.sort(values, axis=None).reshape(shape)
        elif data == "constant":
            values[...] = 2
        elif data == "mostly zeros" and low < 0:
            values *= self.generator.random(shape, np.float32) < 0.05
        elif data == "with NaNs" and dtype in FLOATS:
            values[self.generator.random(shape, np.float32) < 0.001] = np.nan
        array = self._laid_out(shape, dtype, layout)
        array[...] = values
        return array

    def _laid_out(self, shape: tuple[int, ...], dtype: str, layout: str) -> np.ndarray:
        axis, index, whole = self.randrange(len(shape)), [slice(None)] * len(shape), list(shape)
        if layout == "permuted":
            order = self.sample(range(len(shape)), len(shape))
            return np.empty([shape[k] for k in order], dtype).transpose(np.argsort(order))
        if layout == "part":
            whole[-1], index[-1] = shape[-1] + self.randint(1, 9), slice(1, shape[-1] + 1)
        elif layout == "every other":
            whole[axis], index[axis] = 2 * shape[axis], slice(None, None, 2)
        elif layout == "reversed":
            index[axis] = slice(None, None, -1)
        return np.empty(whole, dtype, "F" if layout == "Fortran" else "C")[tuple(index)]


def _in_c_order(function: Callable[..., Any], *args: Any, **params: Any) -> Callable[[], Any]:
    if isinstance(function, np.ufunc):
        return lambda: function(*args, **params, order="C")
    return lambda: np.asarray(function(*args, **params), order="C")


def _tensor(x: np.ndarray) -> torch.Tensor:
    """PyTorch has no negative strides, so its users copy."""
    return torch.from_numpy(x.copy() if min(x.strides) < 0 else x)


def _in_torch(function: Callable[..., Any], **params: Any) -> Callable[..., Any]:
    return lambda *arrays: function(*map(_tensor, arrays), **params).numpy()


# Each has the dtypes that it is drawn in, its least input, and the peer's function.
_UNARY: dict[str, tuple[dict[str, int], float, Any]] = {
    **{name: (FLOATS, -4, getattr(np, name)) for name in ("exp", "expm1", "sin", "cos", "tanh")},
    **{name: (FLOATS, 0.1, getattr(np, name)) for name in ("log", "log1p", "sqrt")},
    **{name: (REALS, -4, getattr(np, name)) for name in ("abs", "square")},
    "erf": (FLOATS, -4, scipy.special.erf),
    "sigmoid": (FLOATS, -4, scipy.special.expit),
    "relu": (REALS, -4, lambda x: np.maximum(x, 0, order="C")),
    "relu6": (REALS, -4, lambda x: np.clip(x, 0, 6, order="C")),
    **{
        name: (FLOATS, -4, _in_torch(getattr(layers, name))) for name in ("gelu", "elu", "softplus")
    },
    "swish": (FLOATS, -4, _in_torch(layers.silu)),
    "hard_swish": (FLOATS, -4, _in_torch(layers.hardswish)),
}
_BINARY = ("add", "subtract", "multiply", "divide", "minimum", "maximum", "power")


def elementwise(draws: Draws) -> tuple[str, Any, Any]:
    shape, name = (
        draws.shape(),
        draws.choice([*_UNARY, *_BINARY * 2, "clamp", "cast", "quantize", "dequantize"]),
    )
    if name in _UNARY:
        dtypes, low, peer = _UNARY[name]
        x = draws.array(shape, draws.among(dtypes), low=low)
        return name, lambda: getattr(uk, name)(x), _in_c_order(peer, x)
    if name in _BINARY:
        dtype = draws.among(FLOATS if name in ("divide", "power") else REALS)
        other = draws.choice(
            [
                shape,
                shape,
                shape[-1:],
                (*shape[:-1], 1),
                (1,),
                tuple(draws.choice([n, 1]) for n in shape),
            ]
        )
        a, b = (draws.array(each, dtype, low=0.1) for each in (shape, other))
        a += 11 * (name == "subtract")
        return name, lambda: getattr(uk, name)(a, b), _in_c_order(getattr(np, name), a, b)
    quant = uk.Quantization(0.0625, 3)
    if name == "dequantize":
        x = draws.array(shape, "int8")
        return (
            name,
            lambda: uk.dequantize(x, quant=quant),
            lambda: np.subtract(x, 3, dtype="f", order="C") * np.float32(0.0625),
        )
    x = draws.array(shape, "float32" if name == "quantize" else draws.among(REALS))
    if name == "quantize":
        x[np.isnan(x)] = 0
        return (
            name,
            lambda: uk.quantize(x, quant=quant, dtype="int8"),
            lambda: (np.rint(x * 16) + 3).clip(-128, 127).astype("int8", order="C"),
        )
    if name == "clamp":
        return name, lambda: uk.clamp(x, 1, 3), lambda: np.clip(x, 1, 3, order="C")
    dtype = "float64" if x.dtype == "float32" else "float32"
    return name, lambda: uk.cast(x, dtype), lambda: x.astype(dtype, order="C")


def reductions(draws: Draws) -> tuple[Any, ...]:
    shape, name = (
        draws.shape(),
        draws.choice(["sum", "sum", "mean", "max", "min", "argmax", "argmin", "vecdot", "top_k"]),
    )
    dtype = draws.among(
        FLOATS if name == "vecdot" else REALS | {"bool": 4 * (name in ("sum", "argmax"))}
    )
    x, axis = draws.array(shape, dtype), draws.randrange(len(shape))
    if name == "vecdot":
        y = draws.array(draws.choice([shape, shape[-1:]]), dtype)
        return name, lambda: uk.vecdot(x, y), _in_c_order(np.vecdot, x, y), 16 * shape[-1]
    if name == "top_k":
        k = min(draws.between(1, 100), shape[axis])

        def top_k() -> np.ndarray:
            return torch.topk(_tensor(x), k, axis)[0].contiguous().numpy()

        return f"{name} k={k} axis={axis}", lambda: uk.top_k(x, k, axis)[0], top_k
    several = tuple(sorted(draws.sample(range(len(shape)), min(2, len(shape)))))
    axes = draws.choice([axis, axis, axis, None, *[several] * (not name.startswith("arg"))])
    terms = (
        x.size
        // np.sum(
            x[
                tuple(
                    slice(n if axes is not None and k not in np.atleast_1d(axes) else 1)
                    for k, n in enumerate(shape)
                )
            ],
            axes,
        ).size
    )
    if name == "sum" and dtype == "float16":
        name = "mean"  # the sum would overflow
    ours, theirs = getattr(uk, name), getattr(np, name)
    return (
        f"{name} axis={axes}",
        lambda: ours(x, axes),
        _in_c_order(theirs, x, axes),
        4 * terms ** (name == "sum"),
    )


def softmax_and_norms(draws: Draws) -> tuple[Any, ...]:
    shape, name = (
        draws.shape((1, 2, 2, 2, 3, 4)),
        draws.choice(["softmax", "log_softmax", "layer_norm", "rms_norm"]),
    )
    x, ours = draws.array(shape, draws.among(FLOATS)), getattr(uk, name)
    if name.endswith("softmax"):
        axis = draws.choice([-1, draws.randrange(len(shape))])
        return (
            f"{name} axis={axis}",
            lambda: ours(x, axis),
            _in_c_order(getattr(scipy.special, name), x, axis),
            1 + (name == "log_softmax") * shape[axis] * 2**-11,  # SciPy may add the terms in order
        )
    weight = draws.array(shape[-1:], x.dtype.name, "C")

    def theirs() -> np.ndarray:
        return (
            getattr(layers, name)(_tensor(x), shape[-1:], _tensor(weight), eps=1e-5)
            .contiguous()
            .numpy()
        )

    return name, lambda: ours(x, weight, eps=1e-5), theirs, 16


def products(draws: Draws) -> tuple[Any, ...]:
    dtype = draws.among({"float32": 50, "float64": 45, "int8": 5})
    while True:
        rows, depth, columns = (draws.choice([1, *[draws.between(2, 8192)] * 9]) for _ in range(3))
        batch = draws.choice([(), (), (), (draws.between(2, 256),)])
        sizes = [math.prod(batch) * n for n in (rows * depth, depth * columns, rows * columns)]
        if 1e4 <= max(sizes) <= 1e7 and sizes[0] * columns < (2e7 if dtype == "int8" else 1e9):
            break
    a, name = draws.array((*batch, rows, depth), dtype), "matmul"
    if dtype != "int8" and draws.random() < 0.3:
        weights, bias = draws.array((columns, depth), dtype), draws.array((columns,), dtype, "C")
        return (
            "dense",
            lambda: uk.dense(a, weights, bias),
            lambda: np.matmul(a, weights.T, order="C") + bias,
            16 * depth,
        )
    b = draws.array((*draws.choice([batch, ()]), depth, columns), dtype)
    return (
        name,
        lambda: uk.matmul(a, b),
        _in_c_order(np.matmul, a, b, dtype="int32" if dtype == "int8" else None),
        16 * depth,
    )


def convolution_and_pooling(draws: Draws) -> tuple[Any, ...]:
    name = draws.choice(["conv2d", "conv2d", "conv2d", "max_pool2d", "avg_pool2d"])
    while True:
        channels, filters = (
            draws.choice([1, 3, draws.between(4, 256), 8 * draws.between(1, 32)]) for _ in range(2)
        )
        shape = (
            draws.choice([1, 1, draws.between(2, 16)]),
            draws.between(7, 512),
            draws.between(7, 512),
            channels,
        )
        size, stride = (
            draws.choice([1, 3, 3, 3, 5, 7] if name == "conv2d" else [2, 3]),
            draws.choice([1, 1, 2]),
        )
        groups = draws.choice([1, 1, 1, channels, channels // 4 if channels % 4 == 0 else 1])
        filters = filters if groups == 1 else channels
        if (
            1e4 <= math.prod(shape) <= 1e7
            and math.prod(shape) * filters * size**2 // groups < 1e9
            and math.prod(shape[:3]) * filters <= 1e7
        ):
            break
    x = draws.array(shape, "float32")

    def in_torch(function: Callable[..., Any], *more: Any) -> Callable[[], np.ndarray]:
        return lambda: (
            function(_tensor(x).permute(0, 3, 1, 2), *more).permute(0, 2, 3, 1).contiguous().numpy()
        )

    if name != "conv2d":
        ours = getattr(uk, name)
        return (
            f"{name} {size} stride={stride}",
            lambda: ours(x, size=size, stride=stride),
            in_torch(getattr(layers, name), size, stride),
            4,
        )
    x[np.isnan(x)] = 0  # which Winograd's algorithm spreads, in the peer
    weights = draws.generator.normal(0, 1, (filters, size, size, channels // groups)).astype("f")
    theirs = in_torch(
        layers.conv2d, _tensor(weights).permute(0, 3, 1, 2), None, stride, size // 2, 1, groups
    )
    return (
        f"{name} {list(weights.shape)} stride={stride}",
        lambda: uk.conv2d(x, weights=weights, stride=stride, padding=size // 2, groups=groups),
        theirs,
        16 * weights[0].size,
    )


FAMILIES = (elementwise, reductions, softmax_and_norms, products, convolution_and_pooling)


def problems(seed: int, count: int, wanted: Callable[[str], bool]) -> Iterator[tuple[int, Problem]]:
    """Each is drawn by itself, so that one can be timed again alone."""
    for number in range(count):
        family, draws = FAMILIES[number % len(FAMILIES)], Draws(f"{seed} {number}")
        if wanted(f"{family.__name__} #{number}."):
            name, *rest = family(draws)
            yield number, Problem(family.__name__, f"{name}: {'; '.join(draws.words)}", *rest)
