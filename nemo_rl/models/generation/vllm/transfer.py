"""A backend for vLLM's weight-transfer API, for tensors that are already in its process."""

from dataclasses import dataclass

from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from nemo_rl.errors import RunError

NAME = "nemo_rl"


@dataclass
class Tensors(WeightTransferUpdateInfo):
    weights: dict[str, Tensor]  # by their names in a checkpoint's files


class InProcessTransfer(WeightTransferEngine):
    """Loads tensors into vLLM's model, and checks that a sync leaves no parameter out."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = Tensors

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """There is no channel to open."""

    def start_weight_update(self) -> None:
        names = self._used_parameters()
        start_reload(self.model)
        # Leave out the parameters that vLLM derives from others, such as MLA's. A layerwise reload has just removed
        # them.
        left = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        self._missing = _without_lora(names & getattr(self.model, "_ckpt_param_names", left))

    def _used_parameters(self) -> set[str]:
        """Return the parameters' names, without those of any image or audio layers that a run on text still builds."""
        parameters = dict(self.model.named_parameters())
        multimodal = self.model_config.multimodal_config
        if not (multimodal and multimodal.language_model_only):
            return set(parameters)
        of_language_model = set(self.model.get_language_model().parameters())
        return {name for name, each in parameters.items() if each in of_language_model or "lm_head" in name}

    def update_weights(self, update_info: dict[str, dict[str, Tensor]]) -> None:
        # The inherited method also synchronises the accelerator. Our copies block anyway, and a CPU has none.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: Tensors) -> None:
        loaded = self.model.load_weights((name, t.to(self.device)) for name, t in update_info.weights.items())
        self._missing -= _without_lora(loaded or set())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        if self._missing:  # vLLM would only warn, and sample with whatever was in that memory
            raise RunError(f"the weight sync left vLLM without {', '.join(sorted(self._missing))}")

    def shutdown(self) -> None:
        """There is no channel to close."""


def _without_lora(names: set[str]) -> set[str]:
    """Remove the `.base_layer` that vLLM's LoRA wrappers add to parameter names."""
    return {name.replace(".base_layer.", ".") for name in names}


WeightTransferEngineFactory.register_engine(NAME, InProcessTransfer)
