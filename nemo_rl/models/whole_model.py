"""A multimodal model of which we train only the language model, as in any run without images (see forms.py).

Its files, its exports and most of its peft adapters use the whole model's names (`model.language_model.layers.0`),
while training uses those of the causal language model (`model.layers.0`). All the rest, such as a vision encoder and
its projector, is called its *towers*. For any other model the names are the same, and there are no towers.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from nemo_rl.errors import UserError
from nemo_rl.models.huggingface import has_towers, shapes_of, skeleton

T = TypeVar("T")


class WholeModel:
    """Translates between the whole model's names and those of the language model that is trained.

    Attributes:
        model: A skeleton of the whole model.
        trained: A skeleton of the language model. Without towers, it is the same object as `model`.
    """

    def __init__(self, config: Any, *, with_towers: bool = True) -> None:
        self.trained = skeleton(config)
        self.has_towers = with_towers and has_towers(config)
        self.model = skeleton(config, whole=True) if self.has_towers else self.trained
        self._paths: dict[str, str] = {}  # where the trained model's body and head are in the whole model
        if self.has_towers:
            self._paths = {name: self._path_of(name) for name, _ in self.trained.named_children()}
            self._check_fit()

    def whole_name(self, name: str) -> str:
        """Return the whole model's name for a tensor or a layer of the trained model."""
        child = name.partition(".")[0]
        return self._paths.get(child, child) + name.removeprefix(child)

    def trained_name(self, name: str) -> str | None:
        """Return the trained model's name for a tensor or a layer of the whole model, or None if it is in a tower."""
        if not self.has_towers:
            return name
        for child, path in self._paths.items():
            if f"{name}.".startswith(f"{path}."):
                return child + name.removeprefix(path)
        return None

    def join(self, trained: Mapping[str, T], towers: Mapping[str, T]) -> dict[str, T]:
        """Return the trained model's entries under the whole model's names, together with the towers' entries."""
        return {self.whole_name(name): value for name, value in trained.items()} | dict(towers)

    def split(self, whole: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
        """Return what belongs to the trained model, by its names there, and what belongs to the towers."""
        trained = {}
        towers = {}
        for name, value in whole.items():
            if own_name := self.trained_name(name):
                trained[own_name] = value
            else:
                towers[name] = value
        return trained, towers

    def _path_of(self, name: str) -> str:
        """Return the name that the trained model's body or head has in the whole model."""
        child = self.trained.get_submodule(name)
        if child is self.trained.get_output_embeddings():
            counterpart = self.model.get_output_embeddings()
        elif child is self.trained.base_model:
            of_the_same_class = (module for module in self.model.modules() if type(module) is type(child))
            counterpart = next(of_the_same_class, self.model.get_decoder())
        else:  # a classifier's head
            return name
        return next((path for path, module in self.model.named_modules() if module is counterpart), name)

    def _check_fit(self) -> None:
        """Refuse a model whose language model has other weights inside it than it has alone."""
        inside, _ = self.split(shapes_of(self.model))
        if inside != shapes_of(self.trained):
            raise UserError(
                f"{self.model.config.model_type} models are not supported: the language model in them has other "
                f"weights than a {type(self.trained).__name__}"
            )
