"""A few passes of one of timm's models under autocast, for `card_limit.py` and `margin.py` to ask about."""

import argparse

import timm
import torch
from timm.layers import set_fast_norm
from timm.utils import reparameterize_model
from torch import nn

PASSES = 5


def blank_model(name: str, *, fast_norm: bool, reparam: bool) -> nn.Module:
    """The model, with no weights where that is possible. The options are those of timm's benchmark.py."""

    def build() -> nn.Module:
        model = timm.create_model(name)
        return reparameterize_model(model, inplace=True) if reparam else model

    set_fast_norm(fast_norm)
    try:
        with torch.device("meta"):
            return build()
    except RuntimeError:  # a few models compute something while they are built
        return build()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("side", type=int)
    parser.add_argument("batch", type=int)
    for flag in ("--train", "--cudnn-benchmark", "--fast-norm", "--reparam"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.benchmark = args.cudnn_benchmark
    model = blank_model(args.name, fast_norm=args.fast_norm, reparam=args.reparam)
    model.to_empty(device="cuda").train(args.train)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    images = torch.randn(args.batch, 3, args.side, args.side, device="cuda")
    for _ in range(PASSES):
        with torch.set_grad_enabled(args.train), torch.autocast("cuda"):
            loss = model(images).mean()
        if args.train:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        del loss


if __name__ == "__main__":
    main()
