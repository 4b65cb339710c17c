"""Copy the pictures that the `image` recipe uses out of scikit-image's package.

python train/prepare_pictures.py    # writes runs/pictures/training and runs/pictures/validation
"""

from pathlib import Path

import numpy as np
from skimage import data

from unrolled_vamp.io.pictures import write_picture

# The training pictures are CC0 or in the public domain.
PICTURES = {
    "training": "astronaut brick camera cell chelsea coffee grass gravel "
    "hubble_deep_field retina rocket",
    "validation": "coins immunohistochemistry stereo_motorcycle text",
}

if __name__ == "__main__":
    for part, names in PICTURES.items():
        for name in names.split():
            pixels = getattr(data, name)()
            pixels = pixels[0] if isinstance(pixels, tuple) else pixels
            path = Path("runs", "pictures", part, f"{name}.png")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_picture(
                    path, np.moveaxis(pixels, -1, 0) / 255 if pixels.ndim == 3 else pixels / 255
                )
