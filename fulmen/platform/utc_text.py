"""How reports, answers and logs spell a time: in ISO form, ending in "Z"."""

from datetime import UTC, datetime


def utc_text(moment: datetime, timespec: str = "auto") -> str:
    """Of a time in UTC."""
    return moment.isoformat(timespec=timespec).replace("+00:00", "Z")


def epoch_text(seconds: float | None, timespec: str = "microseconds") -> str | None:
    """Of seconds since 1970. All texts of one `timespec` are equally long, so they sort as their times do."""
    return None if seconds is None else utc_text(datetime.fromtimestamp(seconds, UTC), timespec)
