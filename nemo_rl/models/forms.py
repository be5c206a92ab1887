"""The forms in which a multimodal checkpoint is held.

A run without images holds its *language model alone*. That is an ordinary causal language model, so every backend and
parallel layout takes it, and the export copies the other parts, the *towers*, from the base. A run with images holds
the *whole model*. Either way the config is the whole model's, and carries a mark that says which form to build.
"""

import copy
from typing import Any, Literal

from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from nemo_rl.models.auto_classes import class_for, is_classifier, is_decoder_only, text_auto_class
from nemo_rl.models.families import family_of

# "text" is the language model alone, and "images" is the whole model with its processor. "auto_class" is whatever
# transformers' auto class for text builds, which for Gemma and for classifiers includes towers that get no input.
# It is the form of the checkpoints that name none.
Form = Literal["text", "images", "auto_class"]

_MARK = "nemo_rl_form"
_MROPE_SETTINGS = ("mrope_section", "mrope_interleaved")


def in_form(config: Any, form: Form | None) -> Any:
    """Return the config with a request for this form, or with None for its family's usual one.

    A model that lacks the form ignores the request. The result shares its sub-configs with the original.
    """
    config = copy.copy(config)
    vars(config).pop(_MARK, None)
    if form and is_multimodal(config):
        vars(config)[_MARK] = form
    return config


def is_multimodal(config: Any) -> bool:
    """Return whether a config is that of a model with an image encoder around a language model, in any form."""
    return config.get_text_config() is not config and class_for(config, AutoModelForImageTextToText) is not None


def takes_images(config: Any) -> bool:
    """Return whether the model can be trained on images."""
    return bool(family_of(config).image_encoder and getattr(config, "vision_config", None))


def is_vision_model(config: Any) -> bool:
    """Return whether the model is held whole and is given images."""
    form = vars(config).get(_MARK)
    if form == "text" or not takes_images(config):
        return False
    return form == "images" or family_of(config).images_by_default


def has_towers(config: Any) -> bool:
    """Return whether the model that we train is only the language model inside a multimodal one."""
    if not is_multimodal(config) or is_vision_model(config):
        return False
    if vars(config).get(_MARK) == "auto_class":
        is_same_class = class_for(config, AutoModelForCausalLM) is class_for(config, AutoModelForImageTextToText)
        if is_same_class or is_classifier(config):
            return False
    language = language_config(config)
    has_a_class = class_for(language, text_auto_class(config)) is not None
    return has_a_class and is_decoder_only(language) and not config.is_encoder_decoder


def is_held_whole(config: Any) -> bool:
    """Return whether the model that we train is a multimodal one together with its towers."""
    return is_multimodal(config) and not has_towers(config)


def trained_config(config: Any) -> Any:
    """Return the config of the model that the backends build, which for the language model alone is its own."""
    return language_config(config) if has_towers(config) else config


def language_config(config: Any) -> Any:
    """Return the config that makes a multimodal model's language model into a model of its own.

    The config of any other model is returned as it is.
    """
    if not is_multimodal(config):
        return config
    text = config.get_text_config()
    if equivalent := family_of(config).language_model:
        settings = text.to_dict() | dict(equivalent.settings)
        del settings["model_type"]
        # Text has the same position on all of M-RoPE's axes, which makes it plain RoPE.
        rope = {name: value for name, value in text.rope_parameters.items() if name not in _MROPE_SETTINGS}
        language = CONFIG_MAPPING[equivalent.model_type](**settings | {"rope_parameters": rope})
    else:
        language = copy.copy(text)
    # The head belongs to the whole model, so its config describes it.
    language.tie_word_embeddings = getattr(config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    if is_classifier(config):
        language.architectures = config.architectures
        language.num_labels = config.num_labels
    return language
