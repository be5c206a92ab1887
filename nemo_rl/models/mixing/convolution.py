"""A causal depthwise convolution over a prefix tree."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.mixing.prefix_tree import PrefixTree


class TreeConvolution:
    """Convolves each branch together with the few tokens that come before it in its own sequence."""

    def __init__(self, tree: PrefixTree, width: int, device: torch.device) -> None:
        nothing = len(tree.tokens)  # the index of a row of zeros, for what comes before a sequence
        paths = [F.pad(path, (width - 1, 0), value=nothing) for path in tree.paths]
        pieces = [paths[sequence][-(length + width - 1) :] for sequence, length in tree.branches]
        # An output is that of a branch's token if its window ends at one.
        is_own = torch.cat([torch.arange(len(piece)) >= width - 1 for piece in pieces])
        self._inputs = torch.cat(pieces).to(device)
        self._outputs = (is_own.nonzero()[:, 0] - (width - 1)).to(device)
        self._last_inputs = torch.stack([path[len(path) - width + 1 :] for path in paths]).to(device)

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve inputs of [tokens, channels] with a weight of [channels, width]."""
        extended = F.pad(inputs, (0, 0, 0, 1)).index_select(0, self._inputs)
        # As an image of height 1 with its channels last, it needs no transposed copy.
        image = extended[None, None].permute(0, 3, 1, 2)
        outputs = F.conv2d(image, weight[:, None, None], bias, groups=len(weight))
        return outputs.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, self._outputs)

    def last_inputs(self, inputs: Tensor) -> Tensor:
        """Return the inputs that each sequence's next token will need, as [sequences, width - 1, channels]."""
        return F.pad(inputs, (0, 0, 0, 1))[self._last_inputs]
