"""Plans on open sizes: what is proved, what branches, and what is traced again."""

import ctypes
import itertools
import operator
import random
import sys

import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk
from ukernel.core.sizes import estimate, known, least, maybe, most, negated, select, surely

pytestmark = [needs_simd, pytest.mark.usefixtures("scratch_table")]

_Words = ctypes.POINTER(ctypes.c_int64)
Loop = ctypes.CFUNCTYPE(None, _Words, _Words, _Words, ctypes.c_void_p)
_names = itertools.count()


def enters_python(function):
    """Whether a run leaves the fast path. The loops here are Python's, and do not count."""
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_qualname))
    try:
        function()
    finally:
        sys.setprofile(None)
    return "Execution.run" in names


def configured(plan, ndim=2, **options):
    """A kernel for `plan(launch, note, *shape)`, and the list to which `note(*sizes)` adds."""
    notes = []
    loop = Loop(lambda addresses, dims, steps, data: notes.append(dims[1 : 1 + dims[0]]))

    def traced(launch, x, out):
        plan(launch, lambda *sizes: launch.call(loop, [], [len(sizes), *sizes]), *x.shape)

    op = uk.operator(f"tests.open{next(_names)}", infer=lambda x: x)(lambda x: x)
    op.register("planned")(lambda problem: uk.Planned(traced, **options))
    with uk.use(threads=1):
        return op.configure(uk.TensorInfo((None,) * ndim, "uint8"), kernel="planned"), notes


def run(kernel, notes, *shape):
    notes.clear()
    kernel.run(np.empty(shape, np.uint8))
    return list(notes)


class PlainPython:
    """What a plan means: its loops and branches, run on ints."""

    repeat = staticmethod(range)

    def cases(self, condition):
        return [condition]


def random_plan(seed):
    """Nested branches, loops, ifs and refusals. Each statement draws from a seed of its own."""
    steps = [operator.add, operator.sub, operator.mul, least, most, operator.floordiv, operator.mod]
    tests = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]

    def condition(draws, values):
        first, second = (draws.choice(tests)(*draws.sample(values, 2)) for _ in range(2))
        return draws.choice([first, first, first & second, first | second, negated(first)])

    def block(launch, note, values, name, in_a_loop=False):
        for position in range(4):
            draws = random.Random(f"{seed} {name} {position}")
            (a, b), step = draws.sample(values, 2), draws.choice(steps)
            test = condition(draws, values)
            kind = draws.random() * (1 if len(name) < 3 else 0.6)
            if kind < 0.4:
                b = draws.choice([2, 3, most(b, 1)]) if step in steps[-2:] else b
                values = [*values, step(a, b)]
            elif kind < 0.48:
                values = [*values, select(test, a, b)]
            elif kind < 0.6:  # what is proved must be true
                note(select(test, maybe(test), not surely(test)))
            elif kind < 0.8:
                for holds in launch.cases(test):
                    block(launch, note, values, name + str(2 * position + holds), in_a_loop)
            elif kind < 0.86:
                for index in launch.repeat(least(a, 2)):
                    block(launch, note, [*values, index], name + "L", in_a_loop=True)
            elif not in_a_loop and test:
                if kind > 0.95:
                    raise uk.ValidationError("refused")
                values = [*values, a + 1]
        note(*values[-3:])

    return lambda launch, note, m, n: block(launch, note, [m, n, m * n, n - m, 1, 4], "")


def check_against_plain_python(seed):
    plan = random_plan(seed)
    kernel, notes = configured(plan)
    for shape in itertools.product([1, 2, 3, 4, 5, 8], repeat=2):
        expected = []
        try:
            plan(PlainPython(), lambda *sizes: expected.append(list(sizes)), *shape)  # noqa: B023
        except uk.ValidationError:
            with pytest.raises(uk.ValidationError, match="refused"):
                run(kernel, notes, *shape)
            continue
        if kernel.is_native:
            assert not enters_python(lambda: kernel.run(np.empty(shape, "u1")))  # noqa: B023
        assert run(kernel, notes, *shape) == expected, (seed, shape)


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 120), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_the_tapes_do_what_plain_python_would_at_every_size(seeds):
    for seed in seeds:
        check_against_plain_python(seed)


@pytest.mark.parametrize(
    ("claim", "truth"),
    [
        (lambda m, n: m * n * 4 >= n * 4, True),
        (lambda m, n: m * n * 4 > n * 4, None),
        (lambda m, n: m * (n * 4) == (m * 4) * n, True),
        (lambda m, n: m * n // n == m, True),
        (lambda m, n: (n + 15) // 16 >= 1, True),
        (lambda m, n: n % 16 < 16, True),
        (lambda m, n: 2 * n == 7, False),
        (lambda m, n: least(m, 4) <= 4, True),
        (lambda m, n: least(m, n) <= n, True),
        (lambda m, n: abs(m - n) >= 0, True),
        (lambda m, n: select(m < n, 2, 5) > 5, False),
        (lambda m, n: n < float("inf"), True),
        (lambda m, n: n < 0.5, False),
        (lambda m, n: n < 1.5, None),
        (lambda m, n: n == 2**70, False),
    ],
)
def test_comparisons_are_proved_from_ranges(claim, truth):
    found = []
    configured(lambda launch, note, m, n: found.append((surely(claim(m, n)), maybe(claim(m, n)))))
    assert set(found) == {(truth is True, truth is not False)}


def test_each_side_of_a_branch_knows_its_condition_and_one_tape_has_them_all():
    def plan(launch, note, m, n):
        for length in launch.first_of([(1, n == 1), (2, n <= 2), (0, m * n < 10), (-1, True)]):
            note(length, known(n) or 0, estimate(n, 1000))

    kernel, notes = configured(plan)
    assert kernel.is_native and kernel.execution.coverage.tapes == 1
    found = [run(kernel, notes, *shape) for shape in [(9, 1), (9, 2), (3, 3), (4, 3)]]
    assert found == [[[1, 1, 1]], [[2, 2, 2]], [[0, 0, 9]], [[-1, 0, 1000]]]


def test_a_plan_for_the_last_release_is_traced_for_each_side_of_its_ifs():
    def plan(launch, note, m, n):
        is_wide = n > 4
        note({True: 10, False: 20}[is_wide], [1, 2][m == 1], is_wide * 3, int(least(m, 3)))

    kernel, notes = configured(plan)
    assert kernel.is_native and kernel.execution.coverage.tapes == 6
    assert run(kernel, notes, 1, 9) == [[10, 2, 3, 1]]
    assert run(kernel, notes, 7, 4) == [[20, 1, 0, 3]]


@pytest.mark.parametrize(
    ("plan", "reason", "expected"),
    [
        (lambda launch, note, m, n: note(int(n / 2)), "exact value", 50),
        (lambda launch, note, m, n: note(len(f"{n}")), "as text", 3),
        (lambda launch, note, m, n: note(len(np.zeros(n))), "exact value", 100),
        (lambda launch, note, m, n: note(sum(1 for k in range(7) if n // 2**k % 2)), "64 paths", 3),
    ],
)
def test_a_plan_that_no_few_tapes_serve_is_traced_at_its_runs(plan, reason, expected, caplog):
    caplog.set_level("DEBUG", "ukernel")
    kernel, notes = configured(plan)
    assert not kernel.is_native
    assert reason in caplog.text and __file__ in caplog.text
    assert enters_python(lambda: run(kernel, notes, 3, 100))
    assert notes == [[expected]]
    assert not enters_python(lambda: kernel.run(np.empty((8, 100), np.uint8)))


def test_a_variant_of_an_open_size_is_one_of_the_few():
    def plan(launch, note, m, n):
        planner = uk.vector.Planner(launch, target=None)
        note(planner.variant("a", n, 8, 4, 1), planner.variant("b", m < 3, False))
        note(planner.variant("c", 5, 1))

    kernel, notes = configured(plan)
    assert kernel.execution.coverage.tapes == 3
    assert [run(kernel, notes, 1, n) for n in (3, 7, 99)] == [[[n, 0], [5]] for n in (1, 4, 8)]


def test_a_plan_that_fails_at_every_size_fails_at_configure():
    with pytest.raises(uk.BackendError, match="KeyError"):
        configured(lambda launch, note, m, n: {}["missing"])


def test_leaving_a_branch_early_is_refused():
    def plan(launch, note, m, n):
        for is_short in launch.cases(n < 4):
            if is_short:
                return

    with pytest.raises(uk.BackendError, match="by break or return"):
        configured(plan)


def test_a_window_is_on_the_tape():
    def plan(launch, note, m, n):
        note(*launch.window[0], *launch.window[1])

    kernel, notes = configured(plan, axes=(0,))
    x = np.empty((9, 5), np.uint8)
    out, parts = x.copy(), kernel.window(x).split(2)
    assert not enters_python(lambda: [kernel.run(x, out=out, window=w) for w in parts])
    assert notes == [[0, 4, 0, 5], [4, 9, 0, 5]]
    for bounds in [((0, 10), (0, 5)), ((0, 9), (1, 5)), ((0, 9),), ((2**70, 2**71), (0, 5))]:
        with pytest.raises(uk.ValidationError):
            kernel.run(x, out=out, window=uk.Window(bounds))
    kernel.run(x, out=out, window=uk.Window(((3, 3), (0, 5))))
    assert len(notes) == 2


def test_an_operator_whose_out_gives_the_size_is_native():
    def infer(x, out=None):
        return uk.TensorInfo(out.shape if out else (None,), x.dtype)

    sizes = []
    loop = Loop(lambda addresses, dims, steps, data: sizes.append(dims[:2]))
    op = uk.operator("tests.resized", infer=infer)(lambda x: x)
    planned = uk.Planned(lambda launch, x, out: launch.call(loop, [], x.shape + out.shape))
    op.register("planned")(lambda problem: planned)
    kernel = op.configure(uk.TensorInfo((None,), "uint8"))
    assert kernel.is_native
    assert not enters_python(lambda: kernel.run(np.empty(3, "u1"), out=np.empty(8, "u1")))
    assert sizes == [[3, 8]]


def test_a_plan_can_ask_for_the_actual_sizes_of_a_layout_that_was_not_described():
    def plan(launch, note, m, n):
        with launch.on_actual_sizes():
            note(int(surely(m < 4)), known(n) or 0)
        note(int(surely(m == 2)))

    kernel, notes = configured(plan)
    for rows, columns in (3, 5), (2, 5), (2, 6), (9, 5):
        kernel.run(np.empty((rows, 99), np.uint8)[:, :columns])
        assert notes[-2:] == [[rows < 4, columns], [0]]
    assert run(kernel, notes, 3, 5) == [[0, 0], [0]]
