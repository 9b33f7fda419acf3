"""Routines and their plans, as a backend's author writes them."""

import operator

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk
from ukernel import vector as v
from ukernel.codegen.targets import AVX2, TARGETS, Intrinsic
from ukernel.testing.memory import CONTIGUOUS, Guarded

pytestmark = needs_simd

HOST_TARGETS = [t for t in TARGETS if t.runs_on(uk.host_cpu()) and not t.capabilities]
each_target = pytest.mark.parametrize("target", HOST_TARGETS, ids=lambda target: target.name)


def call(routine, target=None, **arguments):
    """Run one routine, through a plan of its own."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}

    def plan(planner, *strided):
        routine(planner, **arguments | dict(zip(arrays, strided, strict=True)))

    v.run_plan(plan, *arrays.values(), target=target)


@v.routine
def add_to(x, out, *, lanes):
    for row in v.loop(x.shape[0]):
        for i in v.over(x.shape[1], 2 * lanes, lanes):
            out[row, i] += x[row, i]


@each_target
@pytest.mark.parametrize(("name", "lanes"), [("int8", 64), ("float16", 16), ("float64", 4)])
@pytest.mark.parametrize("layout", [CONTIGUOUS, "every other element", "reversed"])
def test_over_takes_each_element_once_and_touches_no_other(target, name, lanes, layout):
    for length in range(1, 3 * lanes + 2):
        x, out = (Guarded((2, length), np.dtype(name), layout) for _ in range(2))
        x.array[...], out.array[...] = np.arange(length) % 100, 1
        call(add_to, target, x=x.array, out=out.array, lanes=lanes)
        assert_same(out.array, x.array + 1)
        assert not out.was_written_around()


@v.routine
def product(a, b, bias, out, finish, *, target):
    """out = finish(a @ b + bias), in register tiles."""
    rows, registers = target.tiles["float32"]
    a, out = a.loading(lambda x: x.to("float32")), out.storing(finish).storing(operator.add, bias)
    for top, height in v.runs(a.shape[0], rows, 1):
        for columns in v.over(b.shape[1], registers * target.lanes("float32")):
            sums = v.Tile(height, v.constant(0, "float32", columns.lanes))
            for k in v.loop(b.shape[0]):
                b.prefetch(k + 8, columns.start)
                weights = b[k, columns]
                for row in range(height):
                    sums[row] = v.fma(a[top + row, k], weights, sums[row])
            for row, total in enumerate(sums):
                out[top + row, columns] = total


def at_least(x, low):
    return v.at_least(x, low)


@each_target
def test_a_product_with_an_epilogue_on_two_threads(target):
    random = np.random.default_rng(0)
    a = random.integers(-9, 9, (7, 29)).astype(np.float16).T
    b, bias = (random.integers(-9, 9, shape).astype(np.float32) for shape in ((7, 75), 75))
    programs = set()
    for low in (-20, 3):

        def plan(planner, a, b, out, low=low):
            for first, count in planner.blocks(a.shape[0], 8, shared=True):
                product(
                    planner,
                    a=a.sliced(0, first, count),
                    b=b,
                    bias=planner.keep(bias),
                    out=out.sliced(0, first, count),
                    finish=v.Formula(at_least, low=np.float32(low)),
                )
            programs.update(planner._launch.programs())

        out = np.full((29, 75), np.nan, np.float32)
        v.run_plan(plan, a, b, out, target=target, threads=2)
        assert_same(out, np.maximum(a @ b + bias, low))
    assert len(programs) == 1  # a new number compiles nothing


@each_target
def test_masked_loads_are_not_merged_across_a_store(target):
    @v.routine
    def twice(x):
        for i in v.over(3, 8):
            x[i] += 1
            x[i] += 1

    call(twice, target, x=(x := np.zeros(4, np.float32)))
    assert x.tolist() == [2, 2, 2, 0]


@each_target
def test_lanes_can_be_moved(target):
    @v.routine
    def rearrange(x, turned, notes):
        rows = [x[i, v.Span(0, 8)] for i in range(8)]
        buffer = v.stack("int32", 8, 8)
        for i, column in enumerate(v.transpose(rows)):
            buffer[i, v.Span(0, 8)] = column
        turned.reshaped(64)[v.Span(0, 64)] = buffer.reshaped(64)[v.Span(0, 64)]
        notes[0] = v.fold(v.join(*rows[:4]), operator.add)
        notes[1] = v.lowest_bit(v.mask_bits(rows[1] > 10))
        notes[2] = v.lane(v.reinterpret(rows[1], "int16"), 4)
        notes[3] = x[1].unless(v.any_lane(rows[0] == 7), x[2])[0]
        notes[4] = x.transposed()[1:7:2].shape[0] * 100 + x.transposed()[1::2][1, 2]

    x, turned = np.arange(64, dtype=np.int32).reshape(8, 8), np.zeros((8, 8), np.int32)
    call(rearrange, target, x=x, turned=turned, notes=(notes := np.zeros(5, np.int64)))
    assert_same(turned, x.T)
    assert notes.tolist() == [x[:4].sum(), 3, 10, 16, 300 + x[2, 3]]


@pytest.mark.parametrize("order", "<>")
def test_constants_may_have_either_byte_order(order):
    @v.routine
    def add_all(index, kept, look_up, number, out):
        first = v.Span(0, 4)
        out[first] = kept[first] + look_up(index[first]) + number()

    values = np.array([1, 2, 3, 4], f"{order}f4")

    def plan(planner, index, out):
        number = v.Formula(lambda x: x, x=values[3:])
        add_all(planner, index, planner.keep(values), v.Lookup(values), number, out)

    v.run_plan(plan, np.array([3, 3, 0, 1], np.uint8), out := np.zeros(4, np.float32))
    assert out.tolist() == [9, 10, 8, 10]


def test_every_target_gets_the_cases_of_a_generator(scratch_table):
    def cases():
        yield uk.Case(uk.TensorInfo((3,), "float32"))

    v.body(uk.exp, "float32", "float64", name="mine", cases=cases())(v.exp)
    v.kernel(uk.sum, "float32", cases=cases())(lambda x: v.sum(x))
    for op in uk.exp, uk.sum:
        added = [each for each in op.implementations() if each.backend == "local"]
        assert len(added) >= 3 and all(len(each.cases) == 1 for each in added)


def test_integers_divide_as_pythons_do_and_never_trap():
    @v.routine
    def divide(a, b, quotient, rest):
        for i in v.loop(a.shape[0]):
            quotient[i], rest[i] = a[i] // b[i], a[i] % b[i]

    a, b = np.array([[7, -7, 7, -7, 6, 5, -(2**63)], [2, 2, -2, -2, -3, 0, -1]])
    quotient, rest = np.zeros((2, 7), np.int64)
    call(divide, a=a, b=b, quotient=quotient, rest=rest)
    assert quotient.tolist() == [3, -4, -4, 3, -2, 0, -(2**63)]
    assert rest.tolist() == [1, 1, -1, -1, 0, 5, 0]


@pytest.mark.skipif(AVX2 not in HOST_TARGETS, reason="needs AVX2")
def test_a_targets_own_instruction_may_change_the_lanes():
    widening = Intrinsic("llvm.x86.avx2.pmadd.wd", 32)
    target = AVX2.extended("dots", "avx2", "dots", pairs=widening)

    @v.routine
    def squares(x, out):
        words = x[v.Span(0, 32)]
        out[v.Span(0, 16)] = v.instruction("pairs", "int32", words, words)

    x, out = np.arange(1000, 1032, dtype=np.int16), np.zeros(16, np.int32)
    call(squares, target, x=x, out=out)
    assert out.tolist() == (x.astype(int) ** 2).reshape(16, 2).sum(1).tolist()


def forgets_a_variable(x):
    total = x[0]
    for i in v.loop(x.shape[0]):
        total = total + x[i]
    x[0] = total  # here


def branches_on_a_vector(x):
    with v.when(x[v.Span(0, 4)] > 0):  # here
        pass


def indexes_with_a_float(x):
    x[x[0]] = 1  # here


def mixes_widths(x):
    x[v.Span(0, 4)] = x[v.Span(0, 4)] + x[v.Span(0, 8)]  # here


def downward(x):
    for i in v.loop(7, 0, -1):  # here
        x[i] = 0


def from_the_end(x):
    x[-1] = 0  # here


def all_but_the_last(x):
    x[:-1][0] = 0  # here


def leaves_early(x):  # here, since a break is noticed only once the body has returned
    for _ in v.loop(8):
        break


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (forgets_a_variable, "keep it in a Variable"),
        (branches_on_a_vector, "use any_lane"),
        (indexes_with_a_float, "an index is one integer"),
        (mixes_widths, "vectors of one width"),
        (downward, "step is positive"),
        (from_the_end, "from the end"),
        (all_but_the_last, "from the end"),
        (leaves_early, "cannot be left by break"),
    ],
)
def test_a_mistake_names_its_line(body, cause):
    where = rf"test_routines.py, line \d+, in {body.__name__}"
    with pytest.raises(uk.BackendError, match=rf"{where}: .*{cause}.*\n.*# here"):
        call(v.routine(body), x=np.zeros(8, np.float32))


@each_target
def test_a_spans_count_may_be_a_python_int(target):
    @v.routine
    def first_five(x, out):
        for part in v.Span(0, 8, 5).parts(4):
            out[part] = part.filled(x[part], 9) + 1

    x, out = np.arange(5, dtype=np.float32), np.zeros(8, np.float32)
    call(first_five, target, x=x, out=out)
    assert out.tolist() == [1, 2, 3, 4, 5, 0, 0, 0]
