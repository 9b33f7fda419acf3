"""A problem's parameters, of which an implementation may take over the large ones."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array


class Parameters(Mapping[str, Any]):
    """Values by name. An array that has been taken over is made again whenever it is read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)
        self._makers: dict[str, Callable[[], Array]] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._makers:
            return self._values[name]
        array = self._makers[name]()
        array.flags.writeable = False
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return Parameters, (dict(self),)

    def release(self, name: str, make: Callable[[], Array]) -> None:
        """Let go of an array, which `make()` gives back."""
        array = self._values[name]
        self._makers[name] = make
        self._values[name] = np.broadcast_to(np.zeros((), array.dtype), array.shape)


def outlined(params: Mapping[str, Any]) -> Mapping[str, Any]:
    """The parameters, with zeros that take no memory in place of the arrays that were let go."""
    return params._values if isinstance(params, Parameters) else params
