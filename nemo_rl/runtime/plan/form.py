"""Choosing whether a run holds a multimodal model whole, or only its language model (see `models/forms.py`)."""

from typing import Any

from nemo_rl.config.run import RunConfig
from nemo_rl.data.loading import Loader
from nemo_rl.data.parsing import RowParser
from nemo_rl.data.template import Template
from nemo_rl.errors import UserError
from nemo_rl.models.families import families_with, family_of
from nemo_rl.models.forms import Form, in_form, is_vision_model, takes_images
from nemo_rl.runtime.plan.resumed import resumed
from nemo_rl.runtime.plan.selections import all_selections

FORM_KEY = "the model's form"  # in a run's description


def choose_form(config: RunConfig, model: Any, tokenizer: Any = None) -> Form:
    """Return the form of the run's models. `model` is the policy's transformers config.

    It is the checkpoint's if the run resumes, or else that of `policy.images`, or else the one that the rows need.
    Without the policy's `tokenizer`, as for a plan, no rows are read.
    """
    wants_images = config.policy.images
    if wants_images and not takes_images(model):
        families = families_with(lambda family: family.image_encoder)
        raise UserError(
            f"policy.images: this {family_of(model).name} model takes no images. The multimodal models of these "
            f"families do: {families}."
        )
    if earlier := resumed():
        checkpoint, description = earlier
        form: Form = description.get(FORM_KEY, "auto_class")
        had_images = is_vision_model(in_form(model, form))
        if wants_images not in (None, had_images):
            raise UserError(
                f"policy.images: {checkpoint} was trained {'with' if had_images else 'without'} images, and a resumed "
                "run keeps that. To go on from it, give it as policy.model_name, and give this run another name or "
                "logger.log_dir. To start afresh, set checkpoint.resume=never."
            )
        return form
    if wants_images is None and takes_images(model):
        wants_images = family_of(model).images_by_default
        if not wants_images and tokenizer is not None:
            loader = Loader(config.data, config.data_seed, RowParser.task, Template(tokenizer))
            wants_images = any(map(loader.has_media, all_selections(config)))
    return "images" if wants_images else "text"
