# Search in a local index. search.url would name a retrieval server instead.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: search

data:
  dataset_name: examples/agents/data/search.jsonl

grpo:
  env:
    name: search
    search: {corpus: examples/agents/data/corpus.jsonl, top_k: 2}
    max_turns: 4
