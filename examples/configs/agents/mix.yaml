# Two environments in one run, chosen by a column.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: mix

data:
  dataset_name: examples/agents/data/mix.jsonl

grpo:
  env:
    column: kind
    mix:
      sum: {name: math, tools: [calculator]}
      crate: search
    search: {corpus: examples/agents/data/corpus.jsonl}
    max_turns: 4
