"""A plain training script in the style of torchvision's, in which only one import is ours.

    python examples/trainers/plain_torch.py FOLDER

FOLDER has `train/` and `valid/`, each with a folder of images for each class. If it does not exist,
it is filled with drawings of three shapes. To run the same script on torch's loader, import
`DataLoader` from `torch.utils.data`.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from torch.utils.data import Dataset

from raydata_feed import DataLoader

SIZE = 24


class ImageFolder(Dataset):
    def __init__(self, root, transform):
        self.classes = sorted(folder.name for folder in root.iterdir())
        self.samples = [
            (path, target)
            for target, name in enumerate(self.classes)
            for path in sorted((root / name).iterdir())
        ]
        self.transform = transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, target = self.samples[index]
        with Image.open(path) as image:
            return self.transform(image.convert("RGB")), target


def to_tensor(image):
    pixels = np.array(image.resize((SIZE, SIZE), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def random_crop_and_flip(image):
    left, top, right, bottom = (torch.rand(4) * 0.1 * min(image.size)).tolist()
    image = image.crop((left, top, image.width - right, image.height - bottom))
    return to_tensor(ImageOps.mirror(image) if random.random() < 0.5 else image)


def draw_shapes(root):
    rng = random.Random(0)
    for split, count in (("train", 100), ("valid", 30)):
        for shape in ("ellipse", "line", "rectangle"):
            (folder := root / split / shape).mkdir(parents=True)
            for number in range(count):
                box = [rng.randint(4, 12) for _ in "xy"] + [rng.randint(36, 44) for _ in "xy"]
                color = tuple(rng.randint(128, 255) for _ in "rgb")
                image = Image.new("RGB", (48, 48))
                getattr(ImageDraw.Draw(image), shape)(box, color)
                image.save(folder / f"{number}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    if not args.folder.exists():
        draw_shapes(args.folder)

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train_set = ImageFolder(args.folder / "train", random_crop_and_flip)
    valid_set = ImageFolder(args.folder / "valid", to_tensor)
    train_loader = DataLoader(
        train_set,
        batch_size=16,
        shuffle=True,
        num_workers=args.workers,
        pin_memory=device.type == "cuda",
        drop_last=True,
    )
    valid_loader = DataLoader(valid_set, batch_size=64)

    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * (SIZE // 4) ** 2, len(train_set.classes)),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for epoch in range(args.epochs):
        model.train()
        total = 0.0
        for images, targets in train_loader:
            loss = nn.functional.cross_entropy(model(images.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()

        model.eval()
        with torch.no_grad():
            correct = sum(
                (model(images.to(device)).argmax(1).cpu() == targets).sum().item()
                for images, targets in valid_loader
            )
        accuracy = correct / len(valid_loader.dataset)
        print(f"epoch {epoch}: loss {total / len(train_loader):.4f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
