"""How many parts a Python row's work is cut into."""

from ukernel.process.threads import CHUNKS_PER_THREAD

# The cheapest kernels get through this in about 300 µs, which repays starting a thread.
_BYTES_PER_PART = 16 << 20
# With this much each, threads take several parts, so that a slow one holds nobody up.
_BYTES_PER_FURTHER_PART = 128 << 20


def part_count(bytes_touched: int, threads: int) -> int:
    """How many parts to cut some work into; 1 if sharing it would not pay."""
    if threads == 1 or bytes_touched < 2 * _BYTES_PER_PART:
        return 1
    if bytes_touched < threads * _BYTES_PER_PART:
        return bytes_touched // _BYTES_PER_PART
    further = bytes_touched // threads // _BYTES_PER_FURTHER_PART
    return threads * min(1 + further, CHUNKS_PER_THREAD)
