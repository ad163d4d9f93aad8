"""One real transfer case: an ImageNet ResNet-18 learns a small folder of images, and is compressed.

The folder holds 1,000 training, 500 validation and 2,000 test images of the data set, as PNG files. The weights
are downloaded. This is a demonstration with one seed, and has no control.

`run` gets them at 64 pixels, with the `quick` profile and half the FLOPs. Its recovery is far too short for so deep a
cut.
"""

import tempfile
from dataclasses import asdict
from pathlib import Path

from PIL import Image

from course_utils import compress
from studies.common import Row, run_list, study_data, work_folder

OPTIONS: Row = {"model": "resnet18", "weights": "hf:timm/resnet18.a1_in1k", "normalize": "imagenet", "image_size": 64}
RUNS = [OPTIONS | {"flops": "50%", "profile": "quick", "seed": 0}]


def run(source: str, settings: Row) -> Row:
    data = study_data(source).subset(1000, 500, 2000)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "photos")
        for part, split in {"train": data.train, "val": data.validation, "test": data.test}.items():
            for index, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
                (place := folder / part / data.classes[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image.permute(1, 2, 0).numpy()).save(place / f"{index}.png")
        options = {name: value for name, value in settings.items() if name != "dataset"}
        board = compress(data=folder, out=work_folder() / f"transfer-{data.name}", **options).board
    stages = [asdict(score) for score in board.scores]
    return {"stages": stages, "test_images": board.test_images, "seconds": sum(stage["seconds"] for stage in stages)}


if __name__ == "__main__":
    run_list("transfer")
