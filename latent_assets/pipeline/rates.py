"""Puts a run's speed into words."""


def describe_rate(samples: float, seconds: float, one: str = "a sample") -> str:
    """Return a text such as `12.5/s`, or `25.0 s an image` below one sample a second."""
    if not (samples and seconds):
        return "no rate yet"
    if samples >= seconds:
        return f"{samples / seconds:,.1f}/s"
    return f"{seconds / samples:,.1f} s {one}"
