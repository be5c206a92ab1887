"""Engines that each disagree with the trainer for one reason."""

from dataclasses import replace

import torch

import nemo_rl


class KeepsItsFirstWeights(nemo_rl.BuiltinEngine):
    def __init__(self, spec, slot):
        super().__init__(spec, slot)
        self._first = {}

    def load(self, weights):
        super().load({name: self._first.setdefault(name, tensor.clone()) for name, tensor in weights.items()})


class CutsOff(nemo_rl.BuiltinEngine):
    def add(self, request):
        super().add(replace(request, sampling=replace(request.sampling, top_k=20)))


class MisloadsATensor(nemo_rl.BuiltinEngine):
    def load(self, weights):
        name = "model.layers.1.mlp.down_proj.weight"
        if name in weights:
            weights = weights | {name: weights[name].flip(0)}
        super().load(weights)


class ComputesInBf16(nemo_rl.BuiltinEngine):
    dtype = torch.bfloat16

    def __init__(self, spec, slot):
        super().__init__(replace(spec, precision="bf16"), slot)


class SamplesColder(nemo_rl.BuiltinEngine):
    """Like a cut-off, this raises the log-probs of most of the tokens that it draws."""

    def add(self, request):
        super().add(replace(request, sampling=replace(request.sampling, temperature=0.3)))


class CutsOffAndHidesItsWeights(CutsOff):
    def weights(self):
        raise OSError("not now")
