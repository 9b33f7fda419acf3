"""Putting off Ctrl-C, for code that an exception at the wrong moment would corrupt."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's signal handlers, any of which may raise, run after the `with` and not inside it."""
    numbers = map(int, signal.valid_signals())
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    with contextlib.ExitStack() as deliveries, contextlib.ExitStack() as restorations:

        def defer(number: int, frame: FrameType | None) -> None:
            deliveries.callback(handlers[number], number, frame)

        with contextlib.suppress(ValueError):  # this is not the main thread, so none runs here
            for number, handler in handlers.items():
                signal.signal(number, defer)
                restorations.callback(signal.signal, number, handler)
        yield
