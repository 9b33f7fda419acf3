"""Errors name the keyword that is needed, and suggest a name only if it is close."""

import numpy as np
import pytest

import ukernel as uk
from ukernel.core.errors import unknown

X, W = np.ones((1, 4, 4, 2), "float32"), np.ones((5, 3, 3, 2), "float32")


@pytest.mark.parametrize(
    ("operator", "args", "kwargs", "advice"),
    [
        (uk.conv2d, (X, W), {}, "give weights by keyword, as weights=..."),
        (uk.conv2d, (X, W, np.ones(5)), {}, "as weights=..., bias=..."),
        (uk.conv2d, (X, np.ones(5)), {"weights": W}, "give bias by keyword, as bias=..."),
        (uk.conv2d, (X,), {}, "give weights=..."),
        (uk.quantize, (X, uk.Quantization(1)), {}, "as quant=..., dtype=..."),
        (uk.leaky_relu, (X, 0.1), {}, "give alpha by keyword, as alpha=..."),
        (uk.exp, (X, X), {}, "give out by keyword, as out=..."),
        (uk.add, (X, X, X), {}, "give out by keyword, as out=..."),
        (uk.add, (X, X, "wrap"), {}, "give overflow by keyword, as overflow=..."),
        (uk.exp, (X, 2), {}, "at most 1 positional argument (x); given 2"),
    ],
)
def test_a_missing_or_positional_parameter_names_its_keyword(operator, args, kwargs, advice):
    with pytest.raises(uk.ValidationError) as raised:
        operator(*args, **kwargs)
    assert str(raised.value).endswith(advice)
    assert operator.validate(*args, **kwargs).reason == str(raised.value)


KNOWN = ["sum", "exp", "sigmoid", "log_softmax", "softmax", "avx2_f32_exp", "mylib.rmsnorm", "k"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("epx", "exp"),
        ("EXP", "exp"),
        ("sigmoyd", "sigmoid"),
        ("LogSoftmax", "log_softmax"),
        ("rmsnorm", "mylib.rmsnorm"),
        *[(far, None) for far in ("sub", "softplus", "avx2_f32_log", "logsumexp", "n", "")],
    ],
)
def test_only_a_close_name_is_suggested(typed, meant):
    ending = f"did you mean {meant!r}?" if meant else f"the choices are: {', '.join(sorted(KNOWN))}"
    assert unknown("name", typed, KNOWN).endswith(ending)
