"""The kit on a dispatched function's defaults, and on implementations that decline."""

import os
import textwrap
from pathlib import Path

import numpy as np
import pytest

import ukernel as uk
from ukernel.selectors import dtype, ndim, param, size
from ukernel.testing import ConformanceError, check
from ukernel.testing.lookup import harness_for
from ukernel.testing.samples import cases_of

pytestmark = [
    pytest.mark.usefixtures("scratch_table"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="implementations made in a test need fork"),
]

SMALL_VECTORS = dtype("float64") & ndim(1) & size(max=40)


def with_an_implementation(body, other, when=SMALL_VECTORS, **options):
    function = uk.dispatch(f"defaults.{body.__name__}", **options)(body)
    function.implementation("other", when=when)(other)
    return function


def blur(x, shift=0, /, sigma=1.5, *, width=3, flip=False, mode="wrap", limit=np.inf):
    if width % 2 == 0:
        raise ValueError("the width must be odd")
    return (x[::-1] if flip else x) * sigma + width + shift


def ignoring(name):
    defaults = {"shift": 0, "sigma": 1.5, "width": 3, "flip": False}

    def other(x, shift, sigma, **params):
        params |= {"shift": shift, "sigma": sigma, name: defaults[name]}
        return blur(x, params.pop("shift"), **params)

    return other


@pytest.mark.medium
@pytest.mark.parametrize("name", ["shift", "sigma", "width", "flip"])
def test_an_implementation_that_ignores_a_parameter_is_caught(name):
    with pytest.raises(ConformanceError, match=f"varied='{name}'") as caught:
        check(with_an_implementation(blur, ignoring(name)))
    with pytest.raises(ConformanceError, match="elements wrong"):
        exec(textwrap.dedent(str(caught.value).partition("\n")[2]), {"np": np, "uk": uk})


def test_a_pass_names_the_parameters_that_were_never_varied():
    function = with_an_implementation(blur, ignoring("sigma"), SMALL_VECTORS & param(sigma=1.5))
    assert check(function)[0].covered.endswith("; never varied: limit, mode, sigma")


def test_defaults_stay_as_they_are_where_there_are_cases():
    cases = [uk.Case(np.ones(3))]
    unvaried = "never varied: flip, limit, mode, shift, sigma, width"
    assert unvaried in check(with_an_implementation(blur, ignoring("flip"), cases=cases))[0].covered
    assert unvaried in check(with_an_implementation(blur, ignoring("flip")), cases=cases)[0].covered


def test_only_bools_and_numbers_within_a_factor_of_two_are_made_up():
    def body(x, a=0, b=0.0, c=-1, d=8, e=0.5, f=True, g="s", h=None, i=(1, 2), j=np.nan):
        return x

    function = with_an_implementation(body, body)
    trials = harness_for(function, varies_defaults=True).trials(
        function.implementations()[0], cases_of(function)[:1], thinning=50
    )
    made_up = {}
    for trial in filter(lambda trial: trial.varied, trials):
        made_up.setdefault(trial.varied, []).append(trial.keywords[trial.varied])
    assert made_up == {
        "a": [1],
        "b": [1.0],
        "c": [-2],
        "d": [4, 5, 15, 16],
        "e": [0.25, 0.75, 1.0],
        "f": [False],
    }


def test_a_value_is_skipped_if_the_body_raises_or_does_not_repeat_itself():
    def noisy(x, jitter=False, strict=False):
        if strict:
            raise ValueError("never")
        return x + jitter * np.random.default_rng().random()

    (result,) = check(with_an_implementation(noisy, lambda x, jitter, strict: x + 0))
    assert result.covered.endswith("never varied: jitter, strict")


def test_what_a_made_up_value_writes_or_prints_is_dropped(tmp_path, monkeypatch, capfd):
    def logged(x, save=False):
        if save:
            print("saving", flush=True)
            Path("out.txt").write_text("overwritten")
        return x + 0

    monkeypatch.chdir(tmp_path)
    (result,) = check(with_an_implementation(logged, logged))
    assert "never varied" not in result.covered
    assert not list(tmp_path.iterdir()) and capfd.readouterr().out == ""


def double(x):
    return x + x


def test_declined_trials_are_counted_apart():
    def even_lengths(x):
        return NotImplemented if len(x) % 2 == 0 else 2 * x

    (result,) = check(with_an_implementation(double, even_lengths))
    assert result.status == "passed" and "; 21 more declined" in result.covered


def test_an_implementation_that_always_declines_fails():
    with pytest.raises(ConformanceError, match=r"declined all \d+ trials"):
        check(with_an_implementation(double, lambda x: NotImplemented))


def test_an_implementation_must_decline_before_it_changes_anything():
    def halve(x):
        x /= 2

    def gives_up_half_way(x):
        x[:30] /= 2
        return NotImplemented if len(x) > 30 else None

    with pytest.raises(ConformanceError, match="changed argument 0, and then declined"):
        check(with_an_implementation(halve, gives_up_half_way))


def test_a_validation_error_is_not_taken_for_a_decline():
    def refuses(x):
        raise uk.ValidationError("not today")

    with pytest.raises(ConformanceError, match="raised ValidationError: not today"):
        check(with_an_implementation(double, refuses))
