"""The layouts on two workers in which each family is tested. The docs' table of families is made from these."""

import tempfile
from functools import cache

from nemo_rl.errors import UserError
from nemo_rl.models.policy.interface import ModelSpec
from nemo_rl.models.policy.layout import check_sizes
from nemo_rl.models.recipe import Recipe
from tests.support.family_cases import family_config
from tests.support.policies import layout_of

LAYOUTS = {
    "fsdp": layout_of("dtensor"),
    "tensor": layout_of("dtensor", tp=2),
    "tensor without sp": layout_of("dtensor", tp=2, sequence_parallel=False),
    "context": layout_of("dtensor", cp=2),
    "ring": layout_of("dtensor", cp=2, context_parallel_method="ring"),
    "pipeline": layout_of("dtensor", pp=2),
    "megatron": layout_of("megatron", tp=2),
}


@cache
def accepted_layouts(model_type):
    """Return the names of the layouts that a launch accepts for this family."""
    accepted = set()
    with tempfile.TemporaryDirectory() as folder:
        family_config(model_type).save_pretrained(folder)
        for name, layout in LAYOUTS.items():
            try:
                check_sizes(ModelSpec(Recipe(folder), layout=layout), 2, "policy")
            except UserError:
                continue
            accepted.add(name)
    return accepted
