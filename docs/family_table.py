"""Write the table of model families from the cases that the tests run: python docs/family_table.py"""

import sys
from pathlib import Path

PAGE = Path(__file__).with_name("families.md")
_LAYERS = {
    "gated_delta_net": "Gated DeltaNet",
    "interleaved_gated_delta_net": "Gated DeltaNet",
    "mamba2": "Mamba 2",
    "short_convolution": "short convolutions",
}
_LAYOUTS = {"tensor": "Tensor", "context": "Context", "pipeline": "Pipeline", "megatron": "Megatron"}
_INTRODUCTION = """# Model families

<!-- docs/family_table.py writes this page. -->

Every family here trains on the DTensor backend with FSDP, in full or with LoRA, and samples on the built-in engine.
Both pack samples and compute a shared prompt once, whatever kinds of layer the model has. [Other
models](models.md#supported-models) may work too.

A "yes" means that the tests run a tiny random checkpoint of the family, in its published form, on a CPU in fp32.
Under a layout, the loss and the gradients on two workers equal those of plain transformers. On an engine, the
log-probs match to 1e-4 after an update. A "no" is refused before any weights load. "Untested" is allowed if the
engine has the family.

The layouts are for runs on text. A run [with images](vision.md) uses FSDP alone.
"""
_NOTES = """
Gemma 4 has pipeline stages only in the sizes that have neither per-layer embeddings nor shared keys and values.

## Recurrent layers

Each branch of a shared prompt starts from the recurrent and convolution states at the prompt's end. The recurrence
runs in fp32 as plain matrix products. In half precision on a GPU, it uses the kernels of flash-linear-attention if
the extra `fla` is installed. Those also serve Mamba 2, so `mamba-ssm` is not needed.

FlashAttention cannot cap scores, or let an image's patches see each other. So on a GPU, Gemma 2, and Gemma 3 and 4 on
rows with images, use slower attention from plain matrix products.

## Adding a family

Add a `Family` to `nemo_rl/models/families`, and a tiny config to `tests/support/family_cases.py`. Then run
`tests/functional/test_families.py`, with its slow tests, and `python docs/family_table.py`.
"""


def families_page() -> str:
    from nemo_rl.models.families import FAMILIES
    from tests.support.family_cases import CONFIGS, ON_SGLANG, ON_VLLM
    from tests.support.family_layouts import accepted_layouts

    titles = ["Family", "`model_type`", "Beside attention", *_LAYOUTS.values(), "vLLM", "SGLang", "Images"]
    lines = [_INTRODUCTION, f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    for family in FAMILIES:
        model_type = family.model_types[0]
        cells = [family.name, f"`{model_type}`", _LAYERS[family.recurrent_layer.kind] if family.recurrent_layer else ""]
        if model_type in CONFIGS:
            cells += ["yes" if layout in accepted_layouts(model_type) else "no" for layout in _LAYOUTS]
            cells += ["yes" if engine[model_type] else "untested" for engine in (ON_VLLM, ON_SGLANG)]
        else:  # it is held with its image encoder, and the tests of images cover it
            cells += [*["no"] * len(_LAYOUTS), "yes", "no"]
        cells.append("yes" if family.image_encoder else "no")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, _NOTES])


if __name__ == "__main__":
    sys.path.insert(0, str(PAGE.parents[1]))  # for the tests' cases
    PAGE.write_text(families_page(), encoding="utf-8")
