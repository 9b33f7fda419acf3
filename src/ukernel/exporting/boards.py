"""The targets to export for, and a kernel as it would be configured on each."""

import contextlib
from collections.abc import Iterable, Iterator

from ukernel.codegen.outside_targets import ADDED_BY
from ukernel.codegen.targets import BYTE_DOT_PRODUCTS, BYTE_MATRICES, TARGETS, Target
from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError, unknown
from ukernel.core.features import prerequisites
from ukernel.host.detection import host_cpu
from ukernel.process import float_mode
from ukernel.registry.policy import current_policy, under


def targets_named(names: str | Iterable[str] | None) -> list[Target]:
    """The targets of these names. An architecture's name stands for all of its own."""
    built_in = sorted((x for x in TARGETS if x.name not in ADDED_BY), key=_merit, reverse=True)
    choices = {target.name: [target] for target in built_in}
    for target in built_in:
        choices.setdefault(target.arch, []).append(target)
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    wanted = [host_cpu().arch] if names is None else list(names)
    if not wanted:
        raise ValidationError(f"wanted at least one target, from {', '.join(choices)}")
    for name in wanted:
        if not isinstance(name, str) or name not in choices:
            raise ValidationError(unknown("built-in target", name, list(choices)))
    chosen = {target for name in wanted for target in choices[name]}
    return [target for target in built_in if target in chosen]


@contextlib.contextmanager
def selecting_for(target: Target) -> Iterator[None]:
    """Configure kernels for a CPU that has the target's features, and no others."""
    features = set(target.features).union(*(prerequisites(target.arch, x) for x in target.features))
    board = Cpu(target.arch, frozenset(features), target.name)
    with under(current_policy()._replace(board=board)), float_mode.standard():
        yield


def _merit(target: Target) -> tuple[int, ...]:
    """A library takes one target for the whole kernel, so what speeds up products comes first."""
    for_products = (x in target.capabilities for x in (BYTE_MATRICES, BYTE_DOT_PRODUCTS))
    return target.width, *for_products, len(target.capabilities)
