"""The parts of an overlay that can be switched on and off."""

from collections.abc import Iterable, Mapping

from segrun.errors import OptionError

OVERLAY_PARTS = ("masks", "outlines", "boxes", "labels", "scores", "regions")


def parse_overlay_parts(parts: str | Iterable[str]) -> tuple[str, ...]:
    """Return the parts that a comma-separated string or an iterable names, in canonical order.

    Raises:
        OptionError: A name is not in `OVERLAY_PARTS`.
    """
    names = parts.split(",") if isinstance(parts, str) else parts
    requested = {str(name).strip() for name in names}
    if unknown := sorted(requested - set(OVERLAY_PARTS)):
        raise OptionError(
            f"An overlay has no part {unknown[0]!r}. There are: {', '.join(OVERLAY_PARTS)}."
        )
    return tuple(part for part in OVERLAY_PARTS if part in requested)


def select_overlay_parts(draw: str | Iterable[str] | None, shown: Mapping[str, bool]) -> set[str]:
    """Return the parts in `draw` (None: all), with each part in `shown` switched on or off.

    Raises:
        OptionError: A name is not in `OVERLAY_PARTS`.
    """
    parts = set(parse_overlay_parts(OVERLAY_PARTS if draw is None else draw))
    parts.update(parse_overlay_parts(shown))
    return {part for part in parts if shown.get(part, True)}
