"""The gradient of each sequence's loss, from one mapped kernel, beside the plain formula's."""

import torch
from torch import func

import tvmops


def plain(hidden, matrix, labels):
    return torch.nn.functional.cross_entropy(hidden @ matrix.T, labels)


def ours(hidden, matrix, labels):
    return tvmops.softmax_with_cross_entropy(hidden @ matrix.T, labels)


def main():
    torch.manual_seed(0)
    hidden, matrix, labels = torch.randn(8, 20, 16), torch.randn(50, 16), torch.randint(50, (8, 20))
    labels[0, 5:] = -100  # Each sequence has a mean of its own.
    found, expected = (
        func.vmap(func.grad(loss, 1), (0, None, 0))(hidden, matrix, labels)
        for loss in (ours, plain)
    )
    torch.testing.assert_close(found, expected)
    print("Their norms:", found.flatten(1).norm(dim=1))


if __name__ == "__main__":
    main()
