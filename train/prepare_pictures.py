"""Gather the pictures that the `image` recipe uses, in runs/pictures/training and validation.

git clone --depth 1 https://github.com/imazen/codec-corpus
python train/prepare_pictures.py codec-corpus/CID22/CID22-512

That folder holds the Cloudinary Image Dataset '22 (Sneyers, Ben Baruch and Vaxman; CC BY-SA 4.0),
as 209 pictures in training/ and 41 in validation/. They are used in grey. Eleven more come out of
scikit-image's package, and are CC0 or in the public domain.

It also writes the recipe's start, which is the shipped network with an untrained error map.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import data

import unrolled_vamp as uvamp
from unrolled_vamp.io.pictures import list_pictures
from unrolled_vamp.tasks.imaging.error_map import ErrorMap

PACKAGED = "astronaut brick camera cell chelsea coffee grass gravel hubble_deep_field retina rocket"


def keep(pixels, part, name):
    path = Path("runs", "pictures", part, f"{name}.png")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cid22", type=Path, help="the folder with CID22's training and validation")
    folder = parser.parse_args().cid22
    for part in ("training", "validation"):
        for source in list_pictures(folder / part):
            with Image.open(source) as picture:
                keep(np.asarray(picture.convert("L")), part, source.stem)
    for name in PACKAGED.split():
        keep(getattr(data, name)(), "training", name)
    start = uvamp.load("image")
    torch.manual_seed(0)
    start.error_map = ErrorMap()
    uvamp.save(start, "runs/pictures/start.safetensors")
