"""From what the user names as data to images."""

from collections.abc import Sequence
from dataclasses import dataclass

from course_utils._system import user_path
from course_utils._system.settings import DATA_NAMES
from course_utils.data import ImageData, load_data
from course_utils.data._readers.cifar10_files import holds_cifar10_files
from course_utils.data._readers.folder_layout import has_classes
from course_utils.data._readers.image_files import CENTRAL_SQUARE, Framing
from course_utils.data._readers.own_images import read_labelled, read_unlabelled
from course_utils.data.sources import is_own_folder
from course_utils.profiles import Settings


@dataclass(frozen=True)
class Images:
    """Where the images come from. A model may have a say in their size and framing, so they are read after it."""

    settings: Settings
    given: ImageData | None
    side: int | None
    classes: Sequence[str] | None
    may_lack_labels: bool = False

    @property
    def loose(self) -> bool:
        """Whether they are a folder without labels."""
        source = self.settings.data
        folder = user_path(source)
        is_candidate = self.may_lack_labels and self.given is None and source not in DATA_NAMES and folder.is_dir()
        return is_candidate and not holds_cifar10_files(folder) and not has_classes(folder)

    @property
    def in_folder(self) -> bool:
        return self.given is None and (self.loose or is_own_folder(self.settings.data))

    def read(
        self, side: int | None = None, classes: Sequence[str] | None = None, framing: Framing = CENTRAL_SQUARE
    ) -> tuple[ImageData, Framing]:
        """Return the images, and how a picture became their pixels.

        The arguments are what the model asks of a folder. The user's own settings take precedence.
        """
        settings, limits = self.settings, self.settings.profile.images
        if self.given is not None:
            return self.given.subset(*limits), framing
        if not self.in_folder:
            data = load_data(
                settings.data, images=limits, home=settings.home, image_size=self.side, classes=self.classes
            )
            return data, framing
        folder = user_path(settings.data)
        side = side if self.side is None else self.side
        if self.loose:
            data, framing = read_unlabelled(folder, side, framing)
        else:
            data, framing = read_labelled(folder, side, self.classes or classes, framing)
        return data.subset(*limits), framing
