"""A sequence classifier as the reward. It reads each exchange through its own tokenizer and template."""

from collections.abc import Sequence

from nemo_rl.batch import Batch, Sample
from nemo_rl.data.cache import cached
from nemo_rl.data.chat.transcripts import scored_text
from nemo_rl.data.prompts import rendering
from nemo_rl.data.task import Task
from nemo_rl.data.template import Template
from nemo_rl.environments.interface import Exchange, Score, as_reply
from nemo_rl.errors import RunError, UserError
from nemo_rl.models.copies import pin_model
from nemo_rl.models.huggingface import is_classifier, load_model_config
from nemo_rl.models.names import hidden
from nemo_rl.models.origin import identity, unpinned
from nemo_rl.models.policy.policy import Policy
from nemo_rl.models.policy.probe import probe
from nemo_rl.models.recipe import Recipe
from nemo_rl.models.tokenizer import load_tokenizer


class RewardModel:
    """Prepares a reward model's input and reads its output. The run's workers hold its weights."""

    def __init__(self, name: str, key: str) -> None:
        self.recipe = Recipe(pin_model(name, key), key, "scalar")
        try:
            original = load_model_config(self.recipe.name, key)
        except UserError as error:
            if "not a causal" in str(error):
                raise UserError(f"{error}. For such a model, write a reward function that calls it.") from error
            raise
        if not is_classifier(original):
            raise UserError(f"{key}: {name} has no scoring head. `nemo-rl rm` trains one from preferences.")
        probe(self.recipe)
        config = self.recipe.config().get_text_config()
        self._template = Template(load_tokenizer(self.recipe.name, key))
        if not self._template.tokenizer.chat_template:
            raise UserError(f"{key}: {name} has no chat template to read a prompt and a response with")
        self._limit = getattr(config, "max_position_embeddings", None)
        self._pad_token = config.pad_token_id
        self.fingerprint = f"{hidden(unpinned(self.recipe.name))} ({identity(self.recipe.name)})"

    def check(self, tasks: Sequence[Task]) -> list[Score]:
        """Check the rows, and return a trial's score. The model is not loaded yet, so that is 0."""
        self.check_rows(tasks)
        return [Score(0.0, {})]

    def check_rows(self, tasks: Sequence[Task]) -> None:
        """Raise UserError unless its template can render every task."""

        def render_all() -> None:
            for task in tasks:
                self._text(Exchange(task, as_reply("")))

        cached(tasks, "reward-model", [self._template.fingerprint], render_all)

    def score(self, model: Policy, exchanges: Sequence[Exchange]) -> list[Score]:
        """Score the exchanges with `model`, which holds this reward model's weights."""
        groups: dict[int, int] = {}  # responses to one task share their prompt
        samples = []
        is_truncated = []
        texts = list(map(self._text, exchanges))
        for exchange, tokens in zip(exchanges, self._template.encode(texts), strict=True):
            # transformers takes the score at the last token that is not padding.
            while len(tokens) > 2 and tokens[-1] == self._pad_token:
                tokens.pop()
            kept = tokens[-self._limit :] if self._limit else tokens  # keep the end, where the response is
            is_truncated.append(len(kept) < len(tokens))
            only_the_last = [False] * (len(kept) - 1) + [True]
            group = groups.setdefault(id(exchange.task), len(groups))
            samples.append(Sample(kept, only_the_last, group))
        batch = Batch.from_samples(samples)
        scores = model.forward(batch, "scores")["scores"][batch["trained"]]
        if not scores.isfinite().all():
            raise RunError("the reward model gave a score that is not finite; try policy.precision=fp32")
        pairs = zip(scores.tolist(), is_truncated, strict=True)
        return [Score(score, {"reward_truncations": truncated}) for score, truncated in pairs]

    def _text(self, exchange: Exchange) -> str:
        task = exchange.task
        with rendering(f"{task.location}, for the reward model"):
            prompt = [self._template.structured(message, task.tools) for message in task.messages]
            return scored_text(self._template, prompt, exchange.transcript, task.tools)
