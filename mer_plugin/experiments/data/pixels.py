"""Convert an image file, or an array of any depth, to 8-bit pixels."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

from mer_plugin.experiments.data.arrays import Array
from mer_plugin.experiments.errors import InputError

IMAGE_SIZE = 28, 28
_MAX_VISIBLE_LEVEL = 191  # A lighter drawing has under a quarter of the full contrast on white.
_MAX_MASK_LEVEL = 15  # 8-bit images that are never brighter are masks, or have 4 bits.


def decode_image(data: bytes) -> Array:
    """Return `[28, 28, channels]`: uint8, or float32 in the file's unit for more than 8 bits."""
    image: Image.Image = Image.open(BytesIO(data))
    image.draft(None, (4 * IMAGE_SIZE[0], 4 * IMAGE_SIZE[1]))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(np.asarray(image, np.float32))
    else:
        image = _remove_alpha(image.convert("RGBA")) if image.has_transparency_data else image
        image = image.convert(Image.getmodebase(image.mode).replace("P", "RGB"))
    return np.atleast_3d(np.asarray(image.resize(IMAGE_SIZE, Image.Resampling.BOX)))


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Return the image on white. A drawing that is too light to show there becomes black."""
    alpha = image.getchannel("A")
    if np.ptp(np.asarray(alpha)) == 0:
        return image.convert("RGB")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return ImageOps.invert(alpha) if np.asarray(on_white).min() > _MAX_VISIBLE_LEVEL else on_white


def convert_to_uint8(images: dict[str, Array]) -> dict[str, Array]:
    """Scale the common range of `images`, all of one dtype, to 0..255 unless they have 8 bits."""
    for name, image in images.items():
        if image.dtype.kind == "f" and not np.isfinite(image).all():
            raise InputError(f"{name} holds NaN or infinite pixels. Replace them.")
    minimum = min(float(image.min()) for image in images.values())
    maximum = max(float(image.max()) for image in images.values())
    if image.dtype == np.uint8 and maximum > _MAX_MASK_LEVEL:
        return images
    scale, offset = 255 / (maximum - minimum or 1), np.float32(minimum)
    return {name: ((x - offset) * scale).round().astype(np.uint8) for name, x in images.items()}
