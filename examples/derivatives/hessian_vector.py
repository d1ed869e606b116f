"""A Hessian-vector product through a transformer block, beside the plain formula's."""

import torch
from torch import func

import tvmops


def plain_attention(q, k, v, *, causal):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1) & causal
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def block_loss(weights, x, labels, attention, cross_entropy):
    heads = (x @ weights["qkv"]).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    x = x + attention(*heads, causal=True).transpose(1, 2).flatten(2)
    x = x + torch.nn.functional.gelu(x @ weights["up"]) @ weights["down"]
    return cross_entropy((x @ weights["head"]).flatten(0, 1), labels.flatten())


def main():
    torch.manual_seed(0)
    shapes = {"qkv": (32, 96), "up": (32, 128), "down": (128, 32), "head": (32, 100)}
    weights = {name: torch.randn(shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    direction = {name: torch.randn(shape) for name, shape in shapes.items()}
    x, labels = torch.randn(2, 50, 32), torch.randint(100, (2, 50))

    def product(*parts):
        gradient = func.grad(lambda own: block_loss(own, x, labels, *parts))
        return func.jvp(gradient, (weights,), (direction,))[1]

    ours = product(tvmops.attention, tvmops.softmax_with_cross_entropy)
    plain = product(plain_attention, torch.nn.functional.cross_entropy)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5)
    print("The curvature along it:", sum((ours[n] * direction[n]).sum() for n in shapes).item())


if __name__ == "__main__":
    main()
