"""Opening a broadcast channel from the policy's rank 0 to workers on other devices."""

from functools import partial

from nemo_rl.distributed.channels import Broadcast
from nemo_rl.distributed.worker_group import WorkerGroup


def open_broadcast(trainers: WorkerGroup, receivers: WorkerGroup, to: str = "generation") -> None:
    """Connect the first trainer to all receivers. `to` names the channel on the trainer."""
    slots = [trainers.slots[0], *receivers.slots]
    make_channel = partial(Broadcast, size=len(slots), on_gpus=all(slot.device.type == "cuda" for slot in slots))
    on_one_machine = len({slot.host for slot in slots}) == 1
    address = (
        trainers.workers[0].call("open_channel", partial(make_channel, rank=0, meeting=on_one_machine), to).result()
    )
    receivers.map("open_channel", lambda index: [partial(make_channel, rank=index + 1, meeting=address)])
