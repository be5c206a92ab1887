"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to theirs and back."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.models.experts.stacked import RowsByExpert
from nemo_rl.models.policy.collectives import all_to_all, exchange_rows


def dispatch(group: dist.ProcessGroup, inputs: RowsByExpert, run_own: Callable[[RowsByExpert], Tensor]) -> Tensor:
    """Run each row on the rank that holds its expert. Rank r holds the r-th equal share of the experts."""
    ranks = group.size()
    sent_counts = inputs.counts.view(ranks, -1)
    received_counts = all_to_all(sent_counts, group)  # [source rank, own expert]
    sent_sizes, received_sizes = torch.stack([sent_counts, received_counts]).sum(2).tolist()
    received = exchange_rows(inputs.rows, sent_sizes, received_sizes, group)

    # The rows arrive sorted by their source first, and have to be sorted by expert.
    own_experts = torch.arange(sent_counts.shape[1], device=received.device).repeat(ranks)
    order = own_experts.repeat_interleave(received_counts.flatten(), output_size=len(received)).argsort(stable=True)
    outputs = run_own(RowsByExpert(received.index_select(0, order), received_counts.sum(0)))
    return exchange_rows(outputs.index_select(0, order.argsort()), received_sizes, sent_sizes, group)
