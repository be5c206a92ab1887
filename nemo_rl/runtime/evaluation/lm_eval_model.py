"""Our policy and engines as a model of lm-eval's. The policy scores texts, and the engines continue them.

Texts are tokenised, cut and stopped as in lm-eval's transformers backend, so that the two give the same scores.
"""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from pydantic import ValidationError

from nemo_rl.batch import Batch, Sample
from nemo_rl.config.generation import RESHAPING, GenerationConfig
from nemo_rl.data.prompts import rendering
from nemo_rl.errors import UserError
from nemo_rl.models.generation.interface import Sampling
from nemo_rl.models.policy.policy import Policy
from nemo_rl.rollouts.rollouts import Rollouts
from nemo_rl.runtime.plan.model import ModelPlan
from nemo_rl.tracking.console import Console

log = logging.getLogger("nemo_rl")

_USUAL_NEW_TOKENS = 256  # lm-eval's, for a task that does not say
_TOKENS_AT_A_TIME = 1 << 20
_REQUESTS_AT_A_TIME = 1024
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1}  # options of transformers that then change nothing

_Pair = tuple[list[int], list[int]]  # the tokens of a context, and of its continuation


@dataclass(frozen=True)
class Limits:
    """How long a text may be, in tokens."""

    scored: int  # the model's whole context, unless the user set `policy.max_seq_len`
    sampled: int  # what the engines hold, for a prompt and its response

    def sampling(self, given: dict[str, Any], model: ModelPlan, key: str) -> Sampling:
        """Convert a task's `generation_kwargs`, and refuse what the engines cannot do. `key` is for messages."""
        try:
            options = dict(normalize_gen_kwargs(given, _USUAL_NEW_TOKENS))
        except (TypeError, ValueError) as error:
            raise UserError(f"{key}: {error}") from error
        del options["do_sample"]  # if it is false, the temperature is 0 by now
        options["max_new_tokens"] = options.pop("max_gen_toks")
        options["stop_strings"] = [text for text in options.pop("until") if text]
        if options.get("top_k") in (0, -1):
            del options["top_k"]
        options = {name: value for name, value in options.items() if value != _NEUTRAL.get(name)}
        known = {"temperature", "max_new_tokens", "stop_strings", *RESHAPING}
        if unknown := sorted(options.keys() - known):
            raise UserError(
                f"{key}: the engines have no option {unknown[0]}. Set it to null in eval.lm_eval.gen_kwargs."
            )
        try:
            checked = GenerationConfig(**{"temperature": 0.0} | options)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(f"{key}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
        if options["max_new_tokens"] >= self.sampled:
            raise UserError(
                f"{key}: {options['max_new_tokens']} new tokens leave no room for a prompt in policy.max_seq_len "
                f"({self.sampled}). Raise that, or lower eval.lm_eval.gen_kwargs.max_gen_toks."
            )
        return Sampling(
            stop_tokens=frozenset(model.generation_config.eos_token_id),
            stop_strings=tuple(checked.stop_strings),
            **checked.model_dump(include=known - {"stop_strings"}),
        )


class LmEvalModel(TemplateLM):
    """Answers lm-eval's three kinds of request. `rollouts` is None if no task samples."""

    def __init__(
        self, model: ModelPlan, limits: Limits, policy: Policy, rollouts: Rollouts | None, console: Console
    ) -> None:
        super().__init__()
        self.tokenizer = model.template.tokenizer
        self._model = model
        self._limits = limits
        self._policy = policy
        self._rollouts = rollouts
        self._console = console

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands before a text that has no context."""
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._model.template.fingerprint

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Write a chat that awaits a reply, or one whose last reply is to be continued."""
        variables = {} if add_generation_prompt else {"continue_final_message": True}
        with rendering("eval.lm_eval.apply_chat_template"):
            return self._model.template.render(
                chat_history, generation_prompt=add_generation_prompt, variables=variables
            )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Tokenise a text. By default it gets the tokenizer's start token, unless a chat template has written it."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether greedy decoding would write it."""
        longest = self._limits.scored + 1  # the last token is scored without being read
        pairs = []
        for _texts, context, continuation in requests:
            if len(continuation) >= longest:
                raise UserError(
                    f"eval.lm_eval.tasks: a text to be scored has {len(continuation)} tokens, and the model reads only "
                    f"{self._limits.scored} (policy.max_seq_len)"
                )
            # A context of nothing but white space has no tokens left, as lm-eval moves that to the continuation.
            pairs.append((context[len(continuation) - longest :] or [self.prefix_token_id], continuation))
        cut = sum(len(context) + len(continuation) > longest for _texts, context, continuation in requests)
        _report_cuts(cut, len(requests), self._limits.scored)
        return self._score(pairs)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Return each text's log-probability. A long text is scored in windows."""
        pairs = []
        owners = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self._limits.scored, context_len=1):
                pairs.append(make_disjoint_window(window))
                owners.append(index)
        totals = [0.0] * len(requests)
        for owner, (logprob, _) in zip(owners, self._score(pairs), strict=True):
            totals[owner] += logprob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Continue each context up to the first of its stop texts."""
        if self._rollouts is None:
            raise UserError("eval.lm_eval.tasks: a task asks for samples, though its output_type is not generate_until")
        limits = self._limits
        prompts = []
        cut = 0
        for request in requests:
            context, given = request.args
            sampling = limits.sampling(given, self._model, f"eval.lm_eval.tasks: {request.task_name}")
            tokens = self.tok_encode(context) or [self.prefix_token_id]
            room = limits.sampled - sampling.max_new_tokens
            if len(tokens) > room and limits.sampled < limits.scored:  # lm-eval would let the model read more of it
                raise UserError(
                    f"eval.lm_eval.tasks: a prompt of {request.task_name} and its response may have "
                    f"{len(tokens) + sampling.max_new_tokens} tokens. Set policy.max_seq_len to that or more, or to "
                    f"{limits.sampled} to have such prompts cut."
                )
            cut += len(tokens) > room
            prompts.append((tokens[-room:], sampling))
        _report_cuts(cut, len(requests), limits.sampled)

        self._console.say(f"Sampling {len(prompts):,} responses for lm-eval")
        texts = []
        for (_, sampling), completion in zip(prompts, self._rollouts.complete(prompts, "lm-eval"), strict=True):
            text = self._model.template.decode(completion.without_stop_token(sampling), special_tokens=False)
            texts.append(postprocess_generated_text(text, list(sampling.stop_strings), None))
        return texts

    def _score(self, pairs: list[_Pair]) -> list[tuple[float, bool]]:
        """Run the pairs in sorted order, in which those that begin alike are neighbours and share their beginning."""
        results = [(0.0, True)] * len(pairs)  # which is right for a continuation without tokens
        order = sorted((index for index, pair in enumerate(pairs) if pair[1]), key=pairs.__getitem__)
        longest = max((len(context) + len(continuation) for context, continuation in pairs), default=1)
        size = max(1, min(_REQUESTS_AT_A_TIME, _TOKENS_AT_A_TIME // longest))
        for start in self._console.track("Scoring", range(0, len(order), size)):
            indices = order[start : start + size]
            batch = _as_batch([pairs[index] for index in indices])
            outputs = self._policy.forward(batch, "logprobs", "is_greedy")
            logprobs = batch.sum_per_sample(outputs["logprobs"].double()).tolist()
            greedy_tokens = batch.sum_per_sample(outputs["is_greedy"]).tolist()
            for index, logprob, greedy in zip(indices, logprobs, greedy_tokens, strict=True):
                results[index] = logprob, greedy == len(pairs[index][1])
        return results


def _as_batch(pairs: list[_Pair]) -> Batch:
    """Return a batch in which the continuations are scored, and those of one context are a group."""
    groups: dict[tuple[int, ...], int] = {}
    samples = []
    for index, (context, continuation) in enumerate(pairs):
        tokens = np.array(context + continuation)
        group = groups.setdefault(tuple(context), len(groups))
        samples.append(Sample(tokens, np.arange(len(tokens)) >= len(context), group, index))
    return Batch.from_samples(samples)


def _report_cuts(cut: int, total: int, limit: int) -> None:
    if cut:
        log.warning(
            "Truncated %d of lm-eval's %d prompts on the left to %d tokens (policy.max_seq_len).", cut, total, limit
        )
