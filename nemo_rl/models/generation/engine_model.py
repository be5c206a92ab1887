"""The policy as vLLM and SGLang must be given it: the config to build it from, and the names of its weights."""

import copy
from typing import Any

from torch import Tensor

from nemo_rl.models.conversions import as_published
from nemo_rl.models.families import add_engine_settings, family_of
from nemo_rl.models.huggingface import can_pack
from nemo_rl.models.remote_code import has_own_code
from nemo_rl.models.whole_model import WholeModel


class EngineModel:
    """Describes the policy to an engine whose loaders are written for a checkpoint's files.

    Args:
        config: The policy's transformers config.
        with_towers: Whether the engine runs a multimodal checkpoint's own architecture, and not only its language
            model's. Either way, no weights of a tower are sent.

    Attributes:
        skeleton: The transformers model that corresponds to the engine's, without weights.
    """

    def __init__(self, config: Any, *, with_towers: bool = True) -> None:
        self._whole = WholeModel(config, with_towers=with_towers)
        self.skeleton = self._whole.model

    @property
    def architecture(self) -> str:
        """The name by which the engine looks the model up."""
        return type(self.skeleton).__name__

    @property
    def runs_on_generic_code(self) -> bool:
        """Whether an engine that lacks the architecture can run transformers' code for it, with its own attention."""
        config = self.skeleton.config
        if has_own_code(config) and "AutoModel" not in config.auto_map:  # the class that the engines build
            return False
        has_only_attention = can_pack(config) and not family_of(config.get_text_config()).recurrent_layer
        return self.skeleton.is_backend_compatible() and has_only_attention

    @property
    def tied_weights(self) -> dict[str, str]:
        """The trainer's names of the weights that it never sends, each with the name of the weight that it equals."""
        return dict(self._whole.trained.all_tied_weights_keys)

    def config(self) -> Any:
        """Return the config for the engine to read in place of the model's own.

        It has the run's overrides and new tokens, and says nothing of quantisation, as the trainer's weights have none.
        """
        config = copy.deepcopy(self.skeleton.config)
        config.architectures = [self.architecture]
        add_engine_settings(config)
        return config

    def as_in_files(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return some of the policy's weights as a checkpoint holds them, such as with a tensor for each expert."""
        return as_published(self.skeleton, self._whole.join(weights, {}))
