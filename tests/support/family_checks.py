"""What a family must do on an engine. These functions are here so that another process can import them."""

import torch

from nemo_rl.models.huggingface import named_weights
from nemo_rl.models.recipe import Recipe
from tests.support.engines import PROMPTS, assert_plain, engines, generate, publish
from tests.support.models import load_plain


@torch.no_grad()
def updated(model, seed):
    """Change every parameter and every saved buffer."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in named_weights(model).values():
        tensor += 0.03 * torch.randn(tensor.shape, generator=generator)
    return model


def assert_follows_updates(generation, model):
    """The second samples of each version start from the prefix cache, which the next version must not use."""
    for version in (1, 2):
        publish(generation, updated(model, version), version)
        for _ in range(2):
            assert_plain(model, PROMPTS, generate(generation, PROMPTS))


def check_on_vllm(folder):
    with engines("vllm", folder, in_process=True, recipe=Recipe(folder)) as rig:
        assert_follows_updates(rig.generation, load_plain(folder))
