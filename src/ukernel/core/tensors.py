"""PyTorch's tensors, read and written by PyTorch's own rules. PyTorch is never imported here."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from ukernel.core import dtypes
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError

#: An object of another library, such as a tensor. Its class is not imported, so it has no type.
Foreign: TypeAlias = Any

_Function = TypeVar("_Function", bound=Callable[..., object])


def untraced(function: _Function) -> _Function:
    """A function that `torch.compile` calls as it is, along with all that it calls.

    Left to itself, that would trace our Python, and turn the NumPy in it into PyTorch.
    """
    disabled = None

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            disabled = sys.modules["torch"].compiler.disable(function)
        return disabled(*args, **kwargs)

    return cast(_Function, call)


@functools.lru_cache(256)
def is_tensor_class(kind: type) -> bool:
    """Whether this is `torch.Tensor`, or a subclass."""
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(tensor: Foreign) -> Array:
    """A view of the tensor's memory."""
    try:
        return tensor.numpy()  # type: ignore[no-any-return]
    except (TypeError, RuntimeError) as error:
        refusal = error
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise ValidationError(
            f"wanted data on the CPU; given a Tensor on a GPU or other device ({tensor.device}); "
            "copy it over first, with .cpu()"
        )
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    if tensor.dtype == torch.bfloat16 and tensor.layout == torch.strided and not is_tracked:
        return as_array(tensor.detach().view(torch.int16)).view(dtypes.resolve("bfloat16"))
    way_out = "use .detach()" if is_tracked else "pass a plain dense tensor, from outside any vmap"
    reason = "it requires a gradient" if is_tracked else str(refusal).partition("\n")[0]
    raise ValidationError(f"cannot read a Tensor as an array: {reason}; {way_out}")


def require_writable(tensor: Foreign) -> None:
    """Refuse what PyTorch's own operators would not write to."""
    if tensor.is_inference() and not sys.modules["torch"].is_inference_mode_enabled():
        raise ValidationError(
            "out is an inference tensor, which may be written only inside torch.inference_mode(); "
            "write to a .clone() of it"
        )


def note_writes(outputs: Iterable[object]) -> None:
    """Tell autograd of any tensor among these, so that it will not use values that it had saved."""
    for value in outputs:
        kind: type = type(value)
        if is_tensor_class(kind):
            sys.modules["torch"].autograd.graph.increment_version(value)


def attempt(run: Callable[..., object], arguments: Sequence[Foreign], out: Foreign) -> Foreign:
    """Try the fast path `run` on plain tensors. Returns `None` if it does not apply."""
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    if not arguments or type(arguments[0]) is not kind:
        return None
    is_a_tensor = type(out) is kind
    try:
        arrays = [x.numpy() if type(x) is kind else x for x in arguments]
        written = out.numpy() if is_a_tensor else out
    except (TypeError, RuntimeError):
        return None
    if not is_a_tensor:
        return run(*arrays, out=written)
    if out.is_inference() or run(*arrays, out=written) is None:
        return None
    sys.modules["torch"].autograd.graph.increment_version(out)
    return out
