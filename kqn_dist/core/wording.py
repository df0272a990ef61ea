"""Counts in sentences."""


def counted(count: int, noun: str) -> str:
    """Such as "1 skill" or "1,200 skills"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
