# verl's SFT trainers. ../table.py describes the form.
title: verl's SFT 0.9
entry_points: verl\.trainer\.(fsdp_)?sft_trainer
packages: {verl: ""}

spellings:
  engine@engine: engine
  optim@optim: optim
  model@model: model
  model.partial_pretrain: model.path
  model.fsdp_config: engine
  data.multiturn.messages_key: data.messages_key
  data.multiturn.tools_key: data.tools_key
  optim.warmup_steps_ratio: optim.lr_warmup_steps_ratio
  ulysses_sequence_parallel_size: engine.ulysses_sequence_parallel_size
  use_remove_padding: model.use_remove_padding
  trainer.checkpoint: checkpoint

configs:
  sft_trainer_engine sft_trainer hf_model fsdp profiler: {}
  veomni: {optim.lr_scheduler_type: cosine}
  automodel: {optim.lr: 1.0e-5, optim.lr_scheduler_type: cosine, optim.init_lr_ratio: 0.1, optim.min_lr_ratio: 0.01}

groups:
- translated:
    entry_point: {to: sft.learning_rate, rule: sft_entry_point, default: verl.trainer.sft_trainer}
    (engine|model.strategy): {to: policy.megatron_cfg.enabled, rule: sft_backend}
    optim: {to: "", values: {fsdp: {}, megatron: {}, veomni: {}, automodel: {}}, note: it chooses the defaults under it}
    torchrun.nnodes: cluster.num_nodes
    trainer.n_gpus_per_node: cluster.gpus_per_node
    torchrun.nproc_per_node:
      {to: cluster.gpus_per_node, none: [gpu, auto], note: "all GPUs, if the script leaves it to an argument that is not given"}
    model.tokenizer_path: policy.tokenizer_name
    model.custom_chat_template: policy.chat_template
    engine.cpu_offload: policy.dtensor_cfg.cpu_offload
    trainer.total_epochs: {to: sft.max_num_epochs, default: 4}
    trainer.seed: {to: seed, default: 1}
    trainer.max_ckpt_to_keep: {to: checkpoint.keep_last, default: null}
  without_effect:
    it concerns Hydra, Ray or how data moves between processes: hydra.* *_target_ model
    "`profile` records traces": profiler.* trainer.profile_interval
  unsupported:
    it is no file here, and none of verl's own configs: defaults.*

- under: data
  translated:
    train_files: data.dataset_name
    val_files: data.val_dataset_name
    train_max_samples: {to: data.dataset_cfg.max_samples, none: [-1]}
    val_max_samples: {to: data.val_max_samples, none: [-1]}
    train_batch_size: {to: sft.global_batch_size data.drop_last, default: 256, rule: rows}
    use_dynamic_bsz: {part: policy.max_tokens_per_micro_batch, default: true}
    max_token_len_per_gpu: {to: policy.max_tokens_per_micro_batch, when: .use_dynamic_bsz}
    (micro_batch_size_per_gpu|micro_batch_size): {to: sft.micro_batch_size, when: "!.use_dynamic_bsz"}
    max_length: {to: policy.max_seq_len, default: 1024}
    truncation:
      to: data.tokenization.truncation_side
      default: error
      values: {error: {data.tokenization.truncation_side: null}, left: left, right: right}
      note: in place of an error a long row is dropped and counted
    messages_key: {to: data.prompt_key, when: "!.response_key"}
    (prompt_key|response_key): {to: data.prompt_key data.response_key, rule: sft_column}
    (prompt_dict_keys|response_dict_keys): {part: data.prompt_key data.response_key}
    chat_template: policy.chat_template
    apply_chat_template_kwargs.*: policy.chat_template_kwargs.*
  without_effect:
    rows are read and tokenised before the first step: use_shm num_workers ignore_input_ids_mismatch
    samples are always packed: pad_mode balance_dp_token
    the shape of a row is recognised: multiturn.enable
  unsupported:
    name the column `tools`: tools_key=tools
    set policy.chat_template_kwargs for all rows: enable_thinking_key=enable_thinking enable_thinking_default=none
    such a class returns tokens; write the rows as messages with data.dataset_class: custom_cls.(path|name)

- {include: "../shared.yaml:verl_model", under: model}
- {include: "../shared.yaml:verl_optimizer", under: optim}
- {include: "../shared.yaml:megatron_optimizer", under: optim(|.override_optimizer_config)}
- {include: "../shared.yaml:fsdp", under: engine}
- {include: "../shared.yaml:verl_fsdp", under: engine}
- {include: "../shared.yaml:megatron_sizes", under: engine}
- {include: "../shared.yaml:transformer_config", under: engine.override_transformer_config}
- {include: "../shared.yaml:verl_transformer_config", under: engine.override_transformer_config}
- {include: "../shared.yaml:verl_lite", under: engine}
- {include: "../shared.yaml:verl_checkpoint", under: checkpoint}
- {include: "../shared.yaml:verl_trainer", under: trainer}
- under: engine
  translated:  # of the Automodel and VeOmni engines
    tp_size: policy.dtensor_cfg.tensor_parallel_size
    pp_size: policy.dtensor_cfg.pipeline_parallel_size
    (cp_size|ulysses_parallel_size): {to: policy.dtensor_cfg.context_parallel_size, none: [1]}
    (ep_size|expert_parallel_size): policy.dtensor_cfg.expert_parallel_size
    activation_checkpointing: policy.gradient_checkpointing
  replaced:
    training is in bf16, fp16 or fp32: enable_fp8
  unsupported:
    the router chooses the experts: backend_config.(fake_balanced_gate|fake_gate_noise)
  without_effect:
    it tunes kernels, memory or messages: >-
      use_remove_padding use_megatron_fsdp use_distributed_optimizer override_ddp_config* distributed_strategy
      *_implementation backend_config.* defer_fsdp_grad_sync enable_compile
    weights are read from the Hugging Face model: use_dist_checkpointing dist_checkpointing_* (use|vanilla)_mbridge
