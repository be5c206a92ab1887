"""The loss and the perplexity of a model on rows that SFT reads."""

from typing import Any

from nemo_rl.data.own_columns import as_json
from nemo_rl.data.questions import stable_hash
from nemo_rl.metrics import prefixed, subsets
from nemo_rl.models.policy.policy import Policy
from nemo_rl.runtime.evaluation.results import Results, RowScores, Terms
from nemo_rl.runtime.supervised.examples import Examples
from nemo_rl.tracking.console import Console

_ROWS_AT_A_TIME = 256


def row_id(columns: dict[str, Any]) -> str:
    """Return a hash of a row's columns, by which it is found again in another evaluation."""
    return f"{stable_hash(sorted(as_json(columns).items())) % 2**64:016x}"


def measure_loss(examples: Examples, policy: Policy, console: Console) -> Results:
    """Return the mean of `-logprobs` over the tokens that SFT would train, for all rows and for each data set's."""
    losses: list[float] = []  # the sum over each row's tokens
    tokens: list[float] = []
    for start in console.track("Loss", range(0, len(examples), _ROWS_AT_A_TIME)):
        batch = examples.batch(range(start, min(start + _ROWS_AT_A_TIME, len(examples))))
        logprobs = policy.forward(batch, "logprobs")["logprobs"]
        row_of_token = batch.spread(batch.scalars["group"])[batch["trained"]]
        losses += row_of_token.bincount(-logprobs[batch["trained"]].double()).tolist()
        tokens += row_of_token.bincount().tolist()

    ids = [row_id(record.row) for record in examples.records]
    results = Results()
    for prefix, rows in subsets([record.dataset for record in examples.records]).items():
        loss = Terms([losses[row] for row in rows], [tokens[row] for row in rows], is_per_token=True)
        metrics = {f"{prefix}/loss": loss, f"{prefix}/perplexity": loss._replace(is_exponential=True)}
        sizes = prefixed(prefix, {"loss_tokens": sum(loss.weights), "count": len(rows)})
        figures = {name: terms.value for name, terms in metrics.items()}
        results.add(figures | sizes, RowScores([ids[row] for row in rows], metrics))
    return results
