"""Does a pretrained ResNet-18 see the same in our crops as in torchvision's?

Both sides get the same JPEG. torchvision gets it as `ImageFolder` would, from Pillow. For the
random crops it also gets the box that we drew, since the two draw from different generators.
It needs torchvision, scikit-learn and scikit-image, and downloads microsoft/resnet-18.
"""

import argparse
import io
import itertools

import numpy as np
import torch
from photographs import photographs
from PIL import Image
from torchvision.transforms import functional
from transformers import ResNetForImageClassification

import raydata_feed as rf
from raydata_feed.image._transforms import random_box

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def as_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def random_crops(data: bytes, seed: int) -> tuple[np.ndarray, Image.Image]:
    crop, image = rf.image.random_resized_crop("data", 224), Image.open(io.BytesIO(data))
    ranges = crop.settings["scale"], crop.settings["ratio"]
    box = random_box(image.height, image.width, np.random.default_rng(seed), *ranges)
    ours = crop({"data": data}, np.random.default_rng(seed))["data"]
    return ours, functional.resized_crop(image, *box, [224, 224])


def central_crops(data: bytes, seed: int) -> tuple[np.ndarray, Image.Image]:
    """The usual evaluation, with a shorter side that varies so that few photographs give many."""
    side, image = int(np.random.default_rng(seed).integers(224, 320)), Image.open(io.BytesIO(data))
    ours = rf.image.center_crop("data", 224)(rf.image.resize("data", side)({"data": data}))["data"]
    return ours, functional.center_crop(functional.resize(image, [side]), [224, 224])


@torch.inference_mode()
def top_1(model: torch.nn.Module, images: np.ndarray) -> np.ndarray:
    parts = (((part / 255 - MEAN) / DEVIATION) for part in torch.from_numpy(images).split(16))
    return torch.cat([model(x.permute(0, 3, 1, 2)).logits.argmax(1) for x in parts]).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crops", type=int, default=450, help="a fifth as many are central")
    crops = parser.parse_args().crops
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-18").eval()
    files = list(map(as_jpeg, photographs()))
    results = []
    for make, count in ((random_crops, crops), (central_crops, crops // 5)):
        pairs = map(make, itertools.cycle(files), range(count))
        ours, theirs = map(np.stack, zip(*pairs, strict=True))
        same = (top_1(model, ours) == top_1(model, theirs)).sum()
        results.append(f"{same} of {count}")
    print(
        f"Of {len(files)} photographs, ResNet-18 gives the same top-1 class for {results[0]} "
        f"random crops, and for {results[1]} central ones."
    )


if __name__ == "__main__":
    main()
