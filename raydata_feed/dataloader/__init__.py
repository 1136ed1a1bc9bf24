"""`DataLoader`, which takes the place of torch's. Its modules import torch."""
