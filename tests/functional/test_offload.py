"""Offloaded tensors really leave their memory, and come back as they were."""

import traceback
import weakref

import torch

from nemo_rl import train
from nemo_rl.models.generation.worker import EngineWorker
from nemo_rl.models.policy.cpu_offload import CpuOffload
from nemo_rl.models.policy.trainer import Trainer
from nemo_rl.models.recompute import recompute_activations
from tests.support.runs import untimed


def test_offloaded_tensors_hold_no_memory_and_their_views_stay_valid():
    buffer = torch.arange(12.0)
    views = [buffer[:4], buffer[4:].view(2, 4)]
    cpu_offload = CpuOffload(lambda: views)
    cpu_offload.offload()
    assert buffer.untyped_storage().nbytes() == 0
    with cpu_offload.on_device():
        views[1] += 1
    assert buffer.untyped_storage().nbytes() == 0
    cpu_offload.reload()
    assert buffer.tolist() == [0, 1, 2, 3, *range(5, 13)]


def test_offloaded_activations_are_freed_before_the_backward_pass():
    layer, gradients, kept = torch.nn.Linear(4, 4), [], []
    for offload in (False, True):
        with recompute_activations(offload):
            hidden = layer(torch.ones(2, 4)).tanh()
            loss, storage = layer(hidden).sum(), weakref.ref(hidden.untyped_storage())
        del hidden
        kept.append(storage() is not None)
        gradients.append(torch.autograd.grad(loss, layer.weight))
    assert kept == [True, False]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_offloaded_roles_and_the_engine_never_hold_memory_together(stage, tmp_path, monkeypatch):
    judge = train(stage("rm", "rm.max_num_steps=1")).checkpoint
    options = [f"ppo.env.reward=model:{judge}", "ppo.kl_reward.coeff=0.1", "checkpoint.save_freq=1"]
    options += ["ppo.max_num_steps=2"]
    plain = train(stage("ppo", *options, f"logger.log_dir={tmp_path}/plain"))
    trainers, engines, held = [], [], set()

    def watch(kind, method, before):
        original = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda self, *args: before(self) or original(self, *args))

    def note_the_trainers(_):
        moments = [moment for t in trainers if t._spec.optimizer for moment in t._optimizer.cpu_offload._tensors()]
        weights = [weight for trainer in trainers for weight in trainer._backend.model.parameters()]
        held.update(("trainer", tensor.untyped_storage().nbytes()) for tensor in [*moments, *weights])

    def note_an_export(_):
        assert not any(frame.name in ("begin_export", "export") for frame in traceback.extract_stack())

    def note_the_engine(_):
        held.update(("engine", weight.nbytes) for weight in engines[0]._engine._weights.values())

    watch(CpuOffload, "reload", note_an_export)
    watch(Trainer, "__init__", trainers.append)
    watch(EngineWorker, "__init__", engines.append)
    for method in ("begin_load", "load", "advance"):
        watch(EngineWorker, method, note_the_trainers)
    for method in ("forward", "train", "save"):
        watch(Trainer, method, note_the_engine)
    own = "parameters: true, activations: true"
    options += [
        f"policy.offload={{{own}, reference: true, reward_model: true}}",
        f"ppo.critic.offload={{{own}, optimizer: true}}",
    ]
    assert untimed(train(stage("ppo", *options)).metrics) == untimed(plain.metrics)
    assert (len(trainers), held) == (4, {("trainer", 0), ("engine", 0)})
