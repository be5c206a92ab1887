"""Train what a loaded model marks as trainable, as transformers' `Trainer` does.

The run builds its own copy of the model, on which `requires_grad` means nothing. So that mark is turned into the
options `lora` and `frozen`, unless the config sets one of them.
"""

from typing import Any

from nemo_rl.errors import UserError


def with_trainable_parts(section: dict[str, Any], model: Any, key: str) -> dict[str, Any]:
    """Return a model's section, which is at `key`, with the options that train what the loaded model would."""
    lora = section.get("lora", {})
    if not isinstance(lora, dict) or "rank" in lora or section.get("frozen"):
        return section
    if hasattr(model, "get_base_model"):  # peft's wrapper, which puts a prefix before every name
        model = model.get_base_model()
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    if not trained or not frozen:  # a model that was loaded for inference says nothing about training
        return section
    if getattr(model, "peft_config", None):
        return section | {"lora": _lora_options(model, trained, key) | lora}
    return section | {"frozen": frozen}


def _lora_options(model: Any, trained: list[str], key: str) -> dict[str, Any]:
    """Return the options for an adapter of the same shape as the model's trainable one."""
    layers = {}
    settings = set()
    for name in trained:
        path, is_lora, rest = name.replace(".lora_B.", ".lora_A.").partition(".lora_A.")
        if not is_lora or not rest.endswith(".weight"):
            raise _not_plain_lora(key, f"trains {name}")
        adapter = rest.removesuffix(".weight")
        layer = model.get_submodule(path)
        if getattr(layer, "num_experts", 1) > 1:  # one of the nested wrappers around stacked experts
            path = f"{path.replace('.base_layer', '')}.{layer.parameter_name}"
        layers[path] = layer
        dropout = getattr(layer.lora_dropout[adapter], "p", 0.0)
        settings.add((layer.r[adapter], layer.scaling[adapter], dropout))
    if len(settings) > 1:
        raise _not_plain_lora(key, "has layers of different ranks or scales")
    rank, scaling, dropout = settings.pop()

    short_names = {path.rpartition(".")[2] for path in layers}
    selected = {path for path, _ in model.named_modules() if path.rpartition(".")[2] in short_names}
    # A short name such as `down_proj` would also name any stacked experts.
    has_experts = any(name.endswith("_proj") for name, _ in model.named_parameters())
    targets = short_names if selected == layers.keys() and not has_experts else layers.keys()
    return {"rank": rank, "alpha": scaling * rank, "dropout": dropout, "target_modules": sorted(targets)}


def _not_plain_lora(key: str, reason: str) -> UserError:
    return UserError(
        f"{key}.model_name: the peft model {reason}, which {key}.lora cannot do. The run can still start from it: "
        f"set {key}.lora.rank to train a plain LoRA adapter on top of it, or to 0 to train all its weights."
    )
