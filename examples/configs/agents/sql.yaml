# Text-to-SQL. For Spider or BIRD, db_path is the folder of their databases.
# yaml-language-server: $schema=../../../nemo_rl/config/schema.json
defaults: base.yaml
name: sql

data:
  dataset_name: examples/agents/data/sql.jsonl

grpo:
  env:
    name: sql
    sql: {db_path: examples/agents/data/shop.sqlite}
    max_turns: 4
