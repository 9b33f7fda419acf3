"""The columns in which times are shown."""

HEADINGS = f"{'us/call':>10}", f"{'ns/element':>11}", f"{'speed':>8}"


def figures(seconds: float, elements: int, baseline: float) -> tuple[str, str, str]:
    """Microseconds per call, nanoseconds per element, and speed beside the baseline."""
    per_element = f"{seconds * 1e9 / elements:11.3f}" if elements else f"{'-':>11}"
    return f"{seconds * 1e6:10.2f}", per_element, f"{baseline / seconds:7.1f}x"
