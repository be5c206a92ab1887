# Search, and Python to compute with what was found.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: search-code

data:
  dataset_name: examples/agents/data/search_code.jsonl

grpo:
  env:
    name: search_code
    search: {corpus: examples/agents/data/corpus.jsonl, top_k: 2}
    max_turns: 4
