"""A causal depthwise convolution over a prefix tree."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl.models.mixing.prefix_tree import PrefixTree
from nemo_rl.upload import upload


class TreeConvolution:
    """Convolves each branch together with the few tokens that come before it in its own sequence."""

    def __init__(self, tree: PrefixTree, width: int, device: torch.device) -> None:
        # What comes before each sequence is put after the row's tokens.
        self._earlier_shape = len(tree.paths), width - 1
        earlier = len(tree.tokens) + torch.arange(len(tree.paths) * (width - 1)).view(self._earlier_shape)
        paths = [torch.cat([before, path]) for before, path in zip(earlier, tree.paths, strict=True)]
        pieces = [paths[sequence][-(length + width - 1) :] for sequence, length in tree.branches]
        # An output is that of a branch's token if its window ends at one.
        is_own = torch.cat([torch.arange(len(piece)) >= width - 1 for piece in pieces])
        self._inputs = upload(torch.cat(pieces), device)
        self._outputs = upload(is_own.nonzero()[:, 0] - (width - 1), device)
        self._last_inputs = upload(torch.stack([path[len(path) - width + 1 :] for path in paths]), device)

    def __call__(self, inputs: Tensor, earlier: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve inputs of [tokens, channels] with a weight of [channels, width].

        `earlier` has the `last_inputs` of the sequences' known tokens.
        """
        extended = self._joined(inputs, earlier).index_select(0, self._inputs)
        # As an image of height 1 with its channels last, it needs no transposed copy.
        image = extended[None, None].permute(0, 3, 1, 2)
        outputs = F.conv2d(image, weight[:, None, None], bias, groups=len(weight))
        return outputs.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, self._outputs)

    def last_inputs(self, inputs: Tensor, earlier: Tensor | None) -> Tensor:
        """Return the inputs that each sequence's next token will need, as [sequences, width - 1, channels]."""
        return self._joined(inputs, earlier)[self._last_inputs]

    def _joined(self, inputs: Tensor, earlier: Tensor | None) -> Tensor:
        if earlier is None:
            earlier = inputs.new_zeros(*self._earlier_shape, inputs.shape[1])
        return torch.cat([inputs, earlier.flatten(0, 1)])
