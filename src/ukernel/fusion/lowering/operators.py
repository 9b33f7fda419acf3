"""A chain as an operator, and the implementations that run it in Python or from a table."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.cpu import Cpu
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.steps import Fact, Gather
from ukernel.fusion.lowering.blocks import Blockwise, Piece, PieceRunner
from ukernel.fusion.lowering.problem import ChainProblem
from ukernel.fusion.lowering.stages import Use, part
from ukernel.interop.labels import keys_by_broadcasting
from ukernel.ops.tables import shared_table
from ukernel.registry.cases import Accuracy, slack_for_sums
from ukernel.registry.implementations import REFERENCE
from ukernel.registry.policy import Policy, current_policy, under
from ukernel.runtime.cores import Cores
from ukernel.runtime.definition import Definition
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.operator import Operator, P
from ukernel.runtime.prepared import Windowed
from ukernel.vector import Formula

STEPWISE = "stepwise"

_NOT_ONE_LOOP = (STEPWISE, REFERENCE, "*_fused_lut")
_COST = 8  # of a chain in Python, over that of a copy


class Fused(Operator[P, Any]):
    """An operator made by `uk.fuse`. An implementation of this class serves them all."""

    name = "fuse"
    home = "ukernel.fusion"
    #: Those of `out` and `kernel` that are not the function's own arguments.
    lifecycle_keywords = frozenset({"out", "kernel"})


class Chained(Fused[...]):
    """A chain, as an operator on its inputs. It holds nothing of the function that made it."""

    def __init__(self, name: str, chain: Chain, scalars: bool = False) -> None:
        def function(*inputs: Any) -> None:
            """The chain of a fused function."""

        names = (f"x{k}" for k in range(len(chain.inputs)))
        arguments = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_ONLY) for x in names]
        function.__signature__ = inspect.Signature(arguments)  # type: ignore[attr-defined]
        self.chain = chain
        super().__init__(
            name, function, definition_of(chain.outputs, chain.is_elementwise, scalars)
        )

    def __reduce__(self) -> Any:
        return Chained, (self.name, self.chain, self.definition.scalars)

    def _describe(
        self, values: Sequence[Any], out: Sequence[TensorInfo], params: dict[str, Any], cpu: Cpu
    ) -> Problem:
        problem = super()._describe(values, out, params, cpu)
        return ChainProblem(self.name, problem.inputs, problem.outputs, params, cpu, self.chain)


def definition_of(infer: Callable[..., Any], is_elementwise: bool, scalars: bool) -> Definition:
    """What the runtime needs to know of a chain."""
    cores = Cores() if is_elementwise else None
    accuracy: Any = _accuracy
    return Definition(
        infer, accuracy, _reference, cores=cores, scalars=scalars, axis_keys=keys_by_broadcasting
    )


def stepwise(problem: ChainProblem) -> Windowed:
    """Runs any chain: as fused runs, and between them the steps that have no vector body."""
    return _in_blocks(problem, functools.partial(_pieces, problem.operator, current_policy()))


def chain_table(problem: ChainProblem) -> Array:
    """The result for each of the 256 values of a chain's one input."""
    chain, (x,) = problem.chain, problem.chain.inputs
    is_exact = all(step.action.is_exact for step in chain.steps)  # so nothing need be compiled
    policy = current_policy()._replace(board=None)  # it is computed here, wherever it will be read
    codes = dtypes.every_value(x.dtype).reshape((1,) * (x.ndim - 1) + (256,))
    table = np.empty((1,) * (problem.output.ndim - 1) + (256,), problem.output.dtype)
    with under(policy), np.errstate(all="ignore"):
        pieces = (
            _references(policy, chain) if is_exact else _pieces(problem.operator, policy, chain)
        )
        PieceRunner(chain, pieces).run([codes], [table])
    return shared_table((table.dtype, table.tobytes()), table.ravel)


def _runs(name: str, chain: Chain) -> Iterator[tuple[range, Kernel | None]]:
    """The positions of each run of steps that is one kernel, and of each step that is in none."""
    inputs = chain.inputs
    problem = ChainProblem(name, inputs, chain.outputs(*inputs), {}, current_policy().cpu(), chain)
    start = chain.leaves
    pairs = zip(chain.steps, problem.formulas, strict=True)
    can_join = (
        isinstance(x, Formula) and not isinstance(step.action, Fact | Gather) for step, x in pairs
    )
    for has_bodies, steps in itertools.groupby(can_join):
        positions = range(start, start + len(list(steps)))
        start = positions.stop
        yield from _fused(name, chain, positions) if has_bodies else _singly(positions)


def _fused(name: str, chain: Chain, positions: range) -> Iterator[tuple[range, Kernel | None]]:
    run, _ = _part(chain, positions)
    operator, policy = Chained(name, run), current_policy()
    with under(policy._replace(excluded=policy.excluded + _NOT_ONE_LOOP)):
        try:
            kernel = operator.configure(*run.inputs)
        except ValidationError:
            kernel = None
    if kernel is not None:
        yield positions, kernel
    elif len(run.inputs) + len(run.results) > 32 and len(positions) > 1:  # too many for one loop?
        yield from _fused(name, chain, positions[: len(positions) // 2])
        yield from _fused(name, chain, positions[len(positions) // 2 :])
    else:
        yield from _singly(positions)


def _part(chain: Chain, positions: range) -> tuple[Chain, list[Use]]:
    operands = {Use(k, ()): [Use(x, ()) for x in chain.operands[k]] for k in positions}
    return part(chain, operands, [Use(k, ()) for k in _results_of(chain, positions)])


def _singly(positions: range) -> Iterator[tuple[range, None]]:
    return ((range(k, k + 1), None) for k in positions)


def _results_of(chain: Chain, positions: range) -> list[int]:
    needed = set(chain.results).union(*chain.operands[positions.stop :])
    return [k for k in positions if k in needed]


def _pieces(name: str, policy: Policy, chain: Chain) -> list[Piece]:
    def piece(positions: range, kernel: Kernel | None) -> Piece:
        if kernel is None:
            alone, operands = (
                chain.step(positions[0]).action.alone(None),
                chain.operands[positions[0]],
            )
            return Piece(alone, operands, positions, takes_out=isinstance(alone, np.ufunc))
        results = _results_of(chain, positions)
        _, inputs = _part(chain, positions)
        return Piece(kernel.run, [use.value for use in inputs], results, takes_out=True)

    with under(policy._replace(threads=1)):  # the threads share the blocks
        return list(itertools.starmap(piece, _runs(name, chain)))


def _references(policy: Policy, chain: Chain) -> list[Piece]:
    with under(policy._replace(threads=1)):
        return [
            Piece(step.action.alone(REFERENCE), chain.operands[position], [position])
            for position, step in chain.numbered_steps()
        ]


def _reference(problem: ChainProblem) -> Windowed:
    return _in_blocks(problem, functools.partial(_references, current_policy()))


def _in_blocks(problem: ChainProblem, divide: Callable[[Chain], list[Piece]]) -> Windowed:
    ndim, fixed = problem.output.ndim, problem.fixed_axes()
    axes = [k for k in range(ndim) if problem.chain.is_elementwise and k - ndim not in fixed]
    return Windowed(Blockwise(problem.chain, divide).run, tuple(axes), cost=_COST)


def _accuracy(problem: ChainProblem) -> Accuracy:
    """A step's error can grow without bound in later ones, so this is only a rule of thumb."""
    count = len(problem.chain.steps)
    if all(step.action.is_exact for step in problem.chain.steps):
        return Accuracy()
    if problem.output.dtype.kind in "iu":
        return Accuracy(slack=lambda *_: 1)
    if problem.chain.has_rows:
        return Accuracy(4 * count, slack_for_sums)
    return Accuracy(4 * count, lambda *_: 2.0**-20 * count)
