"""What the reader of each image format returns."""

from collections.abc import Callable
from dataclasses import dataclass

from segrun.sources.orientation import TRANSPOSED_ORIENTATIONS, UPRIGHT, apply_orientation
from segrun.sources.transparency import DecodedImage

MAX_PAGES = 100_000


@dataclass(frozen=True)
class Page:
    """One image in an open file, of which only the header has been read."""

    stored_size: tuple[int, int]
    """(height, width) before `orientation` is applied."""
    decode: Callable[[], DecodedImage]
    """Returns the image in new arrays."""
    orientation: int = UPRIGHT
    copy_suffix: str | None = None
    """The suffix for a copy of the file, if every tool decodes it to the pixels of `read`."""
    is_decoded_upright: bool = False
    """Whether `decode` has already applied `orientation`."""

    @property
    def size(self) -> tuple[int, int]:
        """The upright (height, width)."""
        height, width = self.stored_size
        return (width, height) if self.orientation in TRANSPOSED_ORIENTATIONS else (height, width)

    def read(self) -> DecodedImage:
        """Decode the upright image, as `decode_image` returns it. The file must still be open."""
        image = self.decode()
        return image if self.is_decoded_upright else apply_orientation(image, self.orientation)


def check_page_count(page_count: int) -> None:
    """Raise `ValueError` for more than `MAX_PAGES` pages or animation frames."""
    if page_count > MAX_PAGES:
        raise ValueError(f"it declares {page_count:,} frames, and the limit is {MAX_PAGES:,}")
