"""Checks ukernel and its peers on one task, and races those that are right."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from benchmarks import timing
from benchmarks.peers import Peer, Unsupported
from benchmarks.task import Task

# A peer that is merely less accurate stays in, or being strict would flatter us.
LENIENCY = 8


def contest(
    name: str,
    task: Task,
    peers: Iterable[Peer],
    notes: list[str],
    unit: float,
    others: Mapping[str, Callable[[], Any]] | None = None,
) -> dict[str, Any]:
    """A table's row: times in multiples of `unit` seconds, with each peer in its fastest form.

    A peer that is left out gets a line in `notes`. `others` are timed too, but are not rivals.
    """
    kernel, others, rivals = task.configure(), others or {}, {}
    for peer in peers:
        try:
            entry = peer.enter(task)
            task.spoil()
            entry.run()
            entry.run()  # a peer that overwrites its input goes wrong the second time
            problem = task.disagreement(result := entry.result(), LENIENCY)
        except Unsupported as refusal:
            problem = f"it refuses ({refusal})"
        if problem:
            notes.append(f"{name}: {peer.name} is left out, because {problem}.")
            continue
        if problem := task.disagreement(result):
            notes.append(f"{name}: {peer.name} counts, but is less accurate: {problem}.")
        rivals[peer.name, entry.form] = entry.run

    seconds = timing.race({"ukernel": task.checked_call(kernel), **rivals, **others})
    times = {key: value / unit for key, value in seconds.items()}
    fastest = min(rivals, key=times.__getitem__)
    return {
        "case": name,
        "ukernel": times["ukernel"],
        **{
            peer.name: min((times[key] for key in rivals if key[0] == peer.name), default=None)
            for peer in peers
        },
        **{key: times[key] for key in others},
        "fastest peer": _label(*fastest),
        "speed-up": times[fastest] / times["ukernel"],
        "kernel": kernel.name,
        "_forms": {_label(*key): times[key] for key in rivals},
    }


def _label(peer: str, form: str) -> str:
    return f"{peer} ({form})" if form else peer
