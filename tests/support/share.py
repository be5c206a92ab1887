"""A worker that tells what it has of its machine. It starts quickly, as it imports only torch."""

import os

import torch


class Share:
    def __init__(self, slot):
        self.slot = slot

    def look(self):
        return {"threads": torch.get_num_threads(), "host": self.slot.host, "gloo": os.environ["GLOO_SOCKET_IFNAME"]}

    def pid(self):
        return os.getpid()

    def count(self):
        torch.distributed.all_reduce(ones := torch.tensor(1))
        return int(ones)
