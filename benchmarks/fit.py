"""`drillyard.fit`, with its monitors, beside a bare PyTorch loop on scikit-learn's digits.

    python benchmarks/fit.py [--rounds 7]

The two take turns in one process, and each figure is the median round. Keep the machine idle.
"""

import argparse
import statistics
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import drillyard

EPOCHS, BATCH = 10, 32


def bare(module, batches):
    optimizer = torch.optim.Adam(module.parameters())
    for _ in range(EPOCHS):
        for inputs, labels in batches():
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(inputs), labels).backward()
            optimizer.step()


def timed(train, width):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    started = time.perf_counter()
    train(module)
    return time.perf_counter() - started, nn.utils.parameters_to_vector(module.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (images / 16).float()
    loader = DataLoader(TensorDataset(images, labels), BATCH, shuffle=True)
    kinds = {
        "tensors": (
            (images, labels),
            lambda: ((images[at], labels[at]) for at in torch.randperm(len(labels)).split(BATCH)),
        ),
        "a DataLoader": (loader, lambda: loader),
    }
    for width in (64, 512):
        for kind, (data, batches) in kinds.items():
            sides = (
                lambda module, data=data: drillyard.fit(module, data, optimizer="adam", epochs=EPOCHS),
                lambda module, batches=batches: bare(module, batches),
            )
            ours, theirs = zip(*([timed(side, width) for side in sides] for _ in range(rounds)), strict=True)
            if not torch.equal(ours[0][1], theirs[0][1]):
                raise SystemExit("The two sides ended on different weights.")
            ours, theirs = (statistics.median(seconds for seconds, _ in side) for side in (ours, theirs))
            print(f"width {width}, {kind}: fit {ours:.3f} s, bare {theirs:.3f} s, {ours / theirs - 1:+.0%}", flush=True)


if __name__ == "__main__":
    main()
