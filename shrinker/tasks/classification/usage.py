"""The lines of Python with which a user runs model.onnx on a photo."""

from collections.abc import Sequence

from shrinker.loading.images.image_files import DRAFT_FACTOR, Framing


def usage_lines(image_shape: Sequence[int], framing: Framing) -> str:
    """Return a program that prints the class of photo.jpg. It prepares the picture as `read_pixels` does.

    The names of the classes come from the ONNX file, so no text of the user's is in the program.
    """
    _, height, width = map(int, image_shape)
    lines = [
        "import json, numpy, onnxruntime" + (f", {framing.processor.library}" if framing.processor else ""),
        "from PIL import Image, ImageOps",
        "",
        'photo = Image.open("photo.jpg")',
    ]
    if not framing.processor:
        draft_size = (DRAFT_FACTOR * width, DRAFT_FACTOR * height)
        lines.append(f"photo.draft(None, {draft_size})  # decodes a large JPEG at a smaller size")
    lines.append("photo = ImageOps.exif_transpose(photo)")
    for depth, white in framing.whites.items():
        lines += [
            f"if photo.mode[0] == {depth!r}:  # more than 8 bits",
            f"    values = numpy.nan_to_num(numpy.asarray(photo)) / {int(white)} * 255",
            "    photo = Image.fromarray(values.round().clip(0, 255).astype(numpy.uint8))",
        ]
    lines += [
        'white = Image.new("RGBA", photo.size, "white")  # shows where the photo is transparent',
        'photo = Image.alpha_composite(white, photo.convert("RGBA")).convert("RGB")',
        framing.processor.code if framing.processor else _resizing(framing, height, width),
        "",
        'model = onnxruntime.InferenceSession("model.onnx")',
        '(logits,) = model.run(None, {"images": numpy.float32(pixels[None]) / 255})',
        'classes = json.loads(model.get_modelmeta().custom_metadata_map["classes"])',
        "print(classes[logits.argmax()])",
    ]
    return "\n".join(lines)


def _resizing(framing: Framing, height: int, width: int) -> str:
    """Return the lines that turn `photo` into `pixels`, with Pillow alone."""
    method = f"Image.Resampling.{framing.method.name}"
    lines = []
    if framing.squeezed:
        squeezed_size = (round(width / framing.fraction), round(height / framing.fraction))
        lines.append(f"photo = photo.resize({squeezed_size}, {method})")
    if framing.fraction < 1:
        lines.append(f"photo = ImageOps.fit(photo, {(width, height)}, {method}, bleed={(1 - framing.fraction) / 2})")
    elif not framing.squeezed:
        lines.append(f"photo = ImageOps.fit(photo, {(width, height)}, {method})")
    lines.append("pixels = numpy.asarray(photo).transpose(2, 0, 1)")
    return "\n".join(lines)
