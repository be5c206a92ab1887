# SkyRL's SFT trainer. ../table.py describes the form.
title: SkyRL's SFT 0.5
entry_points: (skyrl|^examples\.).*(main_sft|sft_trainer)
packages: {skyrl: ""}

spellings: {optimizer: optimizer_config, megatron: megatron_config}

groups:
- translated:
    entry_point: {to: "", rule: entry_point, note: "main_sft, or the example whose callback logs the perplexity"}
    strategy: {to: policy.megatron_cfg.enabled, default: megatron, values: {fsdp: false, fsdp2: false, megatron: true}}
    model.path: {to: policy.model_name, default: Qwen/Qwen3-0.6B}
    optimizer_config.lr: {to: sft.learning_rate, default: 1.0e-6}
    placement.num_nodes: cluster.num_nodes
    placement.num_gpus_per_node: {to: cluster.gpus_per_node, default: 4}
    (dataset_name|train_datasets): data.dataset_name
    train_dataset_weights:
      {to: data.dataset_shares, default: null, always: true, rule: shares, when: {sampler: [random]}, note: equal by default}
    (eval_dataset_name|eval_datasets): data.val_dataset_name
    (dataset_split|train_dataset_splits): {to: data.dataset_key, rule: split}
    (eval_dataset_split|eval_dataset_splits): {to: data.val_dataset_key, rule: val_split}
    messages_key: {to: data.prompt_key, none: [messages]}
    max_length: policy.max_seq_len
    batch_size: {to: sft.global_batch_size, default: 4}
    num_steps: sft.max_num_steps
    num_epochs: {to: sft.max_num_epochs, default: 1, when: "!num_steps"}
    eval_before_train: {to: sft.val_at_start, default: false}
    train_on_what:
      {to: sft.train_on, default: last_assistant_message, values: {last_assistant_message: last, all_assistant_messages: all}}
    sampler: {to: data.shuffle, default: random, values: {random: true, sequential: false}}
    resume_from: {to: checkpoint.load_path, none: [latest], note: it must be a checkpoint of this library}
  without_effect:
    rows are read and tokenised before the first step: >-
      num_workers async_batch_collation dataloader_* cache_dir force_recache disable_cache eval_dataset_names
    it belongs to an unsupported feature: dummy_run_max_steps sampler_kwargs*
  unsupported:
    it does not train: dummy_run_full_ctx
    name the columns `tools` and `system`: tools_key=tools system_key=system
    rows are messages or text: (|eval_)pretokenized_dataset_paths
    set data.sampler: sampler_class_path
- {include: "../shared.yaml:skyrl_run"}
- {include: "../shared.yaml:skyrl_model"}
- {include: "../shared.yaml:fsdp", under: fsdp_config}
- {include: "../shared.yaml:megatron_sizes", under: megatron_config}
- {include: "../shared.yaml:megatron_optimizer", under: megatron_config.optimizer_config_kwargs}
- {include: "../shared.yaml:transformer_config", under: megatron_config.transformer_config_kwargs}
