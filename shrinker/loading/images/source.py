"""Where a job's images come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shrinker.loading.images.image_files import CENTRAL_SQUARE, Framing
from shrinker.loading.images.own_images import read_labelled, read_unlabelled
from shrinker.loading.images.splits import ImageData


@dataclass(frozen=True)
class ImageSource:
    """Images that are not read yet. A model can set their size and their crop, so it is opened first."""

    place: Path | Callable[[], ImageData]
    """A folder of pictures, or a function that returns a data set."""
    side: int | None
    """The image size that the user asked for, if any."""
    classes: Sequence[str] | None
    """The class order that the user gave, if any."""
    has_labels: bool
    """Whether the folder has a subfolder for each class."""
    finish: Callable[[ImageData], ImageData]
    """The caller's last step, such as taking a subset."""

    @property
    def in_folder(self) -> bool:
        """Whether the images are files, which can still be read at any size and crop."""
        return isinstance(self.place, Path)

    def read(
        self, side: int | None = None, classes: Sequence[str] | None = None, framing: Framing = CENTRAL_SQUARE
    ) -> tuple[ImageData, Framing]:
        """Return the images, and how a picture became their pixels.

        The arguments are what the model asks of a folder. The user's own settings take precedence.
        """
        if self.side is not None:
            side = self.side
        if not isinstance(self.place, Path):
            data = self.place()
        elif self.has_labels:
            data, framing = read_labelled(self.place, side, self.classes or classes, framing)
        else:
            data, framing = read_unlabelled(self.place, side, framing)
        return self.finish(data), framing
