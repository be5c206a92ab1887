"""What differs between SkyRL's releases: where the defaults are, and which release a recipe is for."""

from pathlib import Path

from nemo_rl.compat.recipe import View
from nemo_rl.compat.rules import Values
from nemo_rl.compat.source_defaults import dataclass_defaults, yaml_defaults


def own_defaults(package: Path, table_name: str, trainer: str | None) -> Values:
    """Return the defaults in SkyRL's source: its dataclasses, or the Hydra config of skyrl-train."""
    if package.name == "skyrl_train":
        return yaml_defaults(package / "config" / "ppo_base_config.yaml")
    files = [package / "train" / "config" / name for name in ("config.py", "sft_config.py")]
    return dataclass_defaults(files, "SFTConfig" if table_name == "skyrl-sft" else "SkyRLTrainConfig")


def is_skyrl_train(view: View) -> bool:
    """Return whether the recipe is for skyrl-train, the package that came before `skyrl`."""
    return (view.recipe.release or "").startswith("train-")


def is_before_0_2(view: View) -> bool:
    """Return whether the recipe is for a release before `skyrl` 0.2."""
    return is_skyrl_train(view) or view.recipe.release == "0.1"
