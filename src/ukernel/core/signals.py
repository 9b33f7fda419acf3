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
    deliveries, is_inside = contextlib.ExitStack(), False

    def stand_in(number: int, frame: FrameType | None) -> None:
        if is_inside:
            deliveries.callback(handlers[number], number, frame)
        else:  # so that no signal is lost if an exception cuts the restoring short
            handlers[number](number, frame)

    with deliveries, contextlib.ExitStack() as restorations:
        with contextlib.suppress(ValueError):  # this is not the main thread, so none runs here
            for number, handler in handlers.items():
                signal.signal(number, stand_in)
                restorations.callback(signal.signal, number, handler)
        try:
            is_inside = True
            yield
        finally:
            is_inside = False
