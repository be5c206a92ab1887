"""Which class implements a model, among transformers' own and those in the model's folder."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import MODEL_FOR_MASKED_LM_MAPPING

from nemo_rl.errors import UserError
from nemo_rl.models.remote_code import has_own_code


def is_classifier(config: Any) -> bool:
    """Return whether the model's head gives scores, as a reward model's or a critic's does."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def text_auto_class(config: Any) -> Any:
    """Return the auto class that builds a model of text with this config's kind of head."""
    return AutoModelForSequenceClassification if is_classifier(config) else AutoModelForCausalLM


def is_decoder_only(config: Any) -> bool:
    """Return whether the model is neither an encoder nor an encoder-decoder, some of which also have a causal class."""
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return not (is_encoder or config.is_encoder_decoder)


def class_for(config: Any, auto_class: Any) -> Any:
    """Return the class that one of transformers' auto classes builds from a config, or None if it has none."""
    if not has_own_code(config):
        return auto_class._model_mapping.get(type(config), None)
    reference = config.auto_map.get(auto_class.__name__)
    if not reference:
        return None
    try:
        return get_class_from_dynamic_module(reference, config.name_or_path)
    except Exception as error:  # the model's code can raise anything
        raise UserError(f"the model's own {reference} cannot be imported: {error}") from error
