"""Formatting counts, sizes and ratios for messages."""


def counted(count: float, thing: str) -> str:
    """Return "1 layer" or "2 layers"."""
    ending = "" if count == 1 else "s"
    return f"{count:,g} {thing}{ending}"


def in_bytes(count: float) -> str:
    """Return a size with its unit."""
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    if count >= 1e3:
        return f"{count / 1e3:,.0f} kB"
    return f"{count:.0f} B"


def as_factor(ratio: float, better: str, worse: str) -> str:
    """Return "2.0 times faster" for a ratio of 2, and "2.0 times slower" for 0.5."""
    return f"{ratio:.1f} times {better}" if ratio >= 1 else f"{1 / ratio:.1f} times {worse}"
