# Groups that several tables include. table.py describes the form.

transformer_config:  # Megatron's own settings
  translated:
    recompute_granularity: {to: ROLE.gradient_checkpointing, values: {full: true, selective: true}}
    moe_router_bias_update_rate:
      {to: ROLE.router_bias_update_rate, default: 0.001, rule: bias_rate, note: the default depends on the model's type}
    moe_router_enable_expert_bias: {to: "", rule: bias_switch, note: it must agree with the model}
    "*": ROLE.megatron_cfg.transformer_config_kwargs.*
  without_effect:
    it tunes kernels, memory or messages: >-
      recompute_(method|modules|num_layers) *_fusion attention_backend deallocate_pipeline_outputs persist_layer_norm
      moe_(grouped_gemm|enable_deepep|token_dispatcher_type|shared_expert_overlap|per_layer_logging|router_dtype)
      use_flash_attn tp_only_amax_red fp8_(recipe|amax_compute_algo|param)
    the layout never changes the result; layers_per_stage deals the layers out: >-
      num_layers_in_(first|last)_pipeline_stage account_for_(embedding|loss)_in_pipeline_split
      pipeline_model_parallel_layout sequence_parallel
  unsupported:
    training is in bf16, fp16 or fp32: fp8 fp4

megatron_sizes:
  translated:
    tensor_model_parallel_size: ROLE.megatron_cfg.tensor_model_parallel_size
    pipeline_model_parallel_size: ROLE.megatron_cfg.pipeline_model_parallel_size
    context_parallel_size: ROLE.megatron_cfg.context_parallel_size
    expert_model_parallel_size: ROLE.megatron_cfg.expert_model_parallel_size
  without_effect:
    the layout never changes the result, and this part of it is chosen here: >-
      expert_tensor_parallel_size virtual_pipeline_model_parallel_size sequence_parallel
      num_layers_in_(first|last)_pipeline_stage

megatron_optimizer:
  translated:
    optimizer_cpu_offload: ROLE.offload.optimizer
  without_effect:
    it tunes how the optimizer's state is stored or moved, which follows the precision here: >-
      optimizer_offload_fraction overlap_cpu_optimizer_d2h_h2d use_precision_aware_optimizer use_distributed_optimizer
      (main_grads|main_params|exp_avg|exp_avg_sq|params)_dtype

engine:  # under the names that vLLM gave them
  translated:
    gpu_memory_utilization: ENGINE.gpu_memory_utilization
    enforce_eager: ENGINE.enforce_eager
    enable_prefix_caching: ENGINE.enable_prefix_caching
    enable_chunked_prefill: ENGINE.enable_chunked_prefill
    max_num_batched_tokens: ENGINE.max_num_batched_tokens
    max_num_seqs: generation.max_num_seqs
    disable_log_stats: ENGINE.disable_log_stats
  without_effect:
    policy.max_seq_len bounds a prompt and its response: max_model_len
    the engine gets the trainer's weights before it samples: load_format
    the engine is set up for training here: >-
      skip_tokenizer_init distributed_executor_backend async_engine logprobs_mode language_model_only
      served_model_name enable_memory_saver
    adapters are set up from policy.lora: >-
      enable_lora fully_sharded_loras max_lora_rank max_loras max_loras_per_batch lora_backend scale_moe_lora_rank

fsdp:
  translated:
    fsdp_size: {to: ROLE.dtensor_cfg.fsdp_size, none: [-1]}
    reshard_after_forward: ROLE.dtensor_cfg.reshard_after_forward
  without_effect:
    it tunes FSDP1, and FSDP2 is used here: >-
      wrap_policy wrap_policy.* (forward|backward)_prefetch limit_all_gathers use_orig_params

verl_model:
  translated:
    path: ROLE.model_name
    trust_remote_code: {to: policy.trust_remote_code, values: {true: true, false: {}}}
    override_config.*: {to: ROLE.hf_config_overrides.*, rule: model_setting}
    external_lib: {to: plugins, rule: plugins}
    enable_gradient_checkpointing: {to: ROLE.gradient_checkpointing, default: true}
    enable_activation_offload: ROLE.offload.activations
    use_liger: ROLE.dtensor_cfg.liger
    lora_adapter_path: {to: ROLE.lora.init_from, rule: adapter, note: "it is trained further, even if lora_rank is 0"}
    lora_rank: {to: ROLE.lora.rank, when: &new_adapter "!.lora_adapter_path"}
    lora_alpha: {to: ROLE.lora.alpha, when: *new_adapter}
    target_modules: {to: ROLE.lora.target_modules, rule: layers, when: *new_adapter}
    exclude_modules: {to: ROLE.lora.exclude_modules, rule: layers, when: *new_adapter}
    lora.target_modules: {to: ROLE.lora.target_modules, rule: layers, when: .lora.rank}
    lora.exclude_modules: {to: ROLE.lora.exclude_modules, rule: layers, when: .lora.rank}
    lora.rank: {to: ROLE.lora.rank, none: [0]}
    lora.alpha: {to: ROLE.lora.alpha, default: 32, when: .lora.rank}
    lora.dropout: {to: ROLE.lora.dropout, when: .lora.rank}
    lora.lora_A_init_method: {to: ROLE.lora.init_method, default: xavier, when: .lora.rank}
    mtp.enable: {to: "", rule: drafts, note: "replaced, if the heads are detached or have no loss"}
  without_effect:
    it chooses kernels or how weights are loaded: >-
      use_shm use_fused_kernels fused_kernel_options.* tiled_mlp.* torch_dtype lora.(merge|dtype|a2a_experimental)
    samples are always packed: use_remove_padding
    it belongs to an unsupported feature: lora.freeze_*
    it belongs to the draft heads: mtp.*
    it is empty: override_config
  unsupported:
    Megatron's checkpoints cannot be read; give the adapter in peft's format as lora_adapter_path: lora.adapter_path
    the config is the model's own, with hf_config_overrides: hf_config_path
    only plain LoRA is offered: lora.type=lora lora.lora_B_init_method=zero lora.dropout_position=pre

verl_optimizer:
  translated:
    lr: UPDATE.learning_rate
    weight_decay: UPDATE.weight_decay
    betas: {to: UPDATE.adam_betas, rule: beta_pair}
    (|override_optimizer_config.adam_)beta(1|2): {to: UPDATE.adam_betas, rule: betas}
    (eps|override_optimizer_config.eps|override_optimizer_config.adam_eps): UPDATE.adam_eps
    clip_grad: {to: UPDATE.max_grad_norm, rule: gradient_clip}
    lr_warmup_steps: {to: UPDATE.warmup_steps, none: [-1], rule: warmup_steps}
    lr_warmup_steps_ratio: {to: UPDATE.warmup_ratio UPDATE.warmup_rounds_down, rule: warmup_ratio}
    zero_indexed_step: {to: UPDATE.warmup_counts_from_zero, rule: first_step, note: false does not move the decay}
    (lr_warmup_init|lr_start): {to: UPDATE.warmup_start_ratio, rule: share_of_the_rate}
    init_lr_ratio: UPDATE.warmup_start_ratio
    (lr_scheduler_type|lr_scheduler|lr_decay_style|warmup_style):
      {to: UPDATE.lr_schedule, rule: schedule}
    min_lr_ratio: {to: UPDATE.min_lr_ratio, rule: lowest_rate}
    (min_lr|lr_min): {to: UPDATE.min_lr_ratio, rule: share_of_the_rate, none: [0]}
    num_cycles: UPDATE.lr_cycles
    (total_training_steps|lr_decay_steps): {to: UPDATE.lr_total_steps, none: [-1], rule: scheduler_steps}
    (optimizer|name):
      to: UPDATE.optimizer
      values:
        {AdamW: {}, adamw: {}, adam: {}, FusedAdam: {}, AdamW8bit: adamw_8bit, PagedAdamW8bit: adamw_8bit, muon: muon, dist_muon: muon}
    muon_momentum: {to: UPDATE.muon_momentum, when: &muon {.optimizer: [muon, dist_muon]}}
    muon_nesterov: {to: UPDATE.muon_nesterov, default: false, when: *muon}
    muon_extra_scale_factor: {to: UPDATE.muon_scale, default: 1.0, rule: muon_scale, when: *muon}
    muon_match_adamw_update_rms: {part: UPDATE.muon_scale}
  without_effect:
    it chooses an implementation of AdamW: >-
      optimizer_impl use_checkpoint_opt_param_scheduler master_weights store_param_remainders master_weight_dtype
      override_optimizer_config.offload_fraction
    it belongs to an unsupported feature: lr_wsd_*
    each matrix is orthogonalised whole, wherever its shards are: >-
      muon_(tp_mode|fp32_matmul_prec) use_layer_wise_distributed_optimizer
    it is empty: override_optimizer_config
  unsupported:
    the weight decay is constant and decoupled: >-
      (weight_decay|wd)_incr_style=constant override_optimizer_config.decoupled_weight_decay=true
    set lr_total_steps: lr_decay_ratio=1
    Muon has torch's iteration and scale here, with AdamW beside it: >-
      muon_num_ns_steps=5 muon_scale_mode=spectral muon_coefficient_type=quintic muon_split_qkv=true muon_scalar_optimizer=adam

verl_fsdp:
  translated:
    param_offload: ROLE.offload.parameters
    optimizer_offload: ROLE.offload.optimizer
    offload_policy: ROLE.dtensor_cfg.cpu_offload
    ulysses_sequence_parallel_size: {to: ROLE.dtensor_cfg.context_parallel_size, none: [1]}
    (dtype|mixed_precision.param_dtype): {to: policy.precision, rule: precision}
  without_effect:
    it tunes kernels, memory or messages: >-
      entropy_* use_torch_compile use_no_sync_for_gradient_accumulation pad_to_length* grad_offload
      strategy forward_only full_determinism mixed_precision.*
    trained weights are always held in fp32: model_dtype
    all seeds derive from `seed`: seed
    it belongs to an unsupported feature: qat.*
  unsupported:
    training is in bf16, fp16 or fp32: qat.enable

verl_megatron:
  translated:
    router_replay.mode: {to: ALGO.router_replay, rule: replay_mode, note: "R3, or R2 with one update in a step"}
    param_offload: ROLE.offload.parameters
    optimizer_offload: ROLE.offload.optimizer
    dtype: {to: policy.precision, rule: precision}
  without_effect:
    it tunes kernels, memory or messages: >-
      grad_offload use_distributed_optimizer entropy_* override_ddp_config* pad_* use_remove_padding forward_only
      use_megatron_fsdp dynamic_context_parallel max_seqlen_per_dp_cp_rank
    weights are read from the Hugging Face model: >-
      use_dist_checkpointing dist_checkpointing_* dist_ckpt_* distrib_optim_* (use|vanilla)_mbridge
    all seeds derive from `seed`: seed
    it belongs to an unsupported feature: qat.*
    routes travel with their samples: router_replay.*
  unsupported:
    training is in bf16, fp16 or fp32: qat.enable
    use override_transformer_config: override_mcore_model_config*

verl_transformer_config:
  translated:
    moe_aux_loss_coeff: {to: ROLE.megatron_cfg.transformer_config_kwargs.moe_aux_loss_coeff, rule: router_loss}
  without_effect:
    it tunes kernels, memory or messages: use_fused_* use_triton_gdn cp_partition_mode sequence_packing_scheduler max_seqlen_per_dp_cp_rank
    it belongs to the indexer's loss: dsa_indexer_use_sparse_loss
  unsupported:
    no loss trains an attention's indexer: dsa_indexer_loss_coeff

verl_veomni:
  translated:
    fsdp_size: {to: ROLE.dtensor_cfg.fsdp_size, none: [-1]}
    ulysses_parallel_size: {to: ROLE.dtensor_cfg.context_parallel_size, none: [1]}
    expert_parallel_size: ROLE.dtensor_cfg.expert_parallel_size
    enable_full_shard: ROLE.dtensor_cfg.reshard_after_forward
    enable_fsdp_offload: ROLE.dtensor_cfg.cpu_offload
    param_offload: ROLE.offload.parameters
    optimizer_offload: ROLE.offload.optimizer
    router_replay.mode: {to: ALGO.router_replay, rule: replay_mode, note: "R3, or R2 with one update in a step"}
  without_effect:
    it tunes kernels, memory or messages: >-
      *_implementation entropy_* pad_to_length* use_torch_compile forward_prefetch forward_only full_determinism strategy
      init_device ckpt_manager enable_reentrant force_use_huggingface activation_gpu_limit basic_modules
    trained weights are always held in fp32: mixed_precision
    all seeds derive from `seed`: seed
  unsupported:
    verl's checkpoints cannot be read: load_checkpoint_path

verl_turbo:
  translated:
    distributed.fully_shard_parallel_size: ROLE.dtensor_cfg.fsdp_size
    distributed.tensor_parallel_size: ROLE.dtensor_cfg.tensor_parallel_size
    distributed.expert_parallel_size: ROLE.dtensor_cfg.expert_parallel_size
    distributed.ulysses_parallel_size: {to: ROLE.dtensor_cfg.context_parallel_size, none: [1]}
    distributed.fsdp_plan.param_dtype: {to: policy.precision, rule: precision}
    memory.recompute: {to: ROLE.gradient_checkpointing, values: {true: true, false: {}}}
  without_effect:
    it says how FSDP Turbo splits a model's modules, which the model's family says here: >-
      distributed.(fsdp|ep|cp|tp)_plan.* distributed.expert_fully_shard_parallel_size memory.* module_patches

verl_lite:  # Megatron Lite
  translated:
    tp: ROLE.megatron_cfg.tensor_model_parallel_size
    pp: ROLE.megatron_cfg.pipeline_model_parallel_size
    cp: ROLE.megatron_cfg.context_parallel_size
    ep: ROLE.megatron_cfg.expert_model_parallel_size
    param_offload: ROLE.offload.parameters
    optimizer_offload: ROLE.offload.optimizer
    router_aux_loss_coef: {part: ROLE.megatron_cfg.enabled, note: it must be 0}
  without_effect:
    the layout never changes the result, and this part of it is chosen here: etp vpp
    it tunes kernels, memory or messages: grad_offload attention_backend_override impl_cfg.(use_thd|optimizer|recompute)

verl_checkpoint:
  translated:
    (save_contents|contents): {to: checkpoint.save_optimizer checkpoint.export_freq, rule: saved}
    load_contents: {to: checkpoint.load_optimizer checkpoint.load_scheduler, rule: loaded}
    async_save: checkpoint.save_in_background
    strict: checkpoint.strict
  without_effect:
    checkpoints have one format for both backends: mbridge_config*

verl_trainer:
  translated:
    total_training_steps: ALGO.max_num_steps
    experiment_name: {to: name, rule: run_name}
    project_name: {to: logger.wandb.project, rule: project}
    logger: {to: logger.wandb.enabled, rule: trackers, note: "and so for each tracker; none is on unless named"}
    nnodes: cluster.num_nodes
    device: {to: cluster.gpus_per_node, values: {cuda: {}, cpu: 0}}
    save_freq: {to: checkpoint.save_freq, none: [-1, 0], rule: period}
    test_freq: {to: ALGO.val_period, none: [-1, 0], rule: period}
    resume_mode: {to: checkpoint.resume, values: {auto: auto, disable: never, resume_path: auto}}
    resume_from_path:
      {to: checkpoint.load_path, when: {.resume_mode: [resume_path]}, note: it must be a checkpoint of this library}
    default_local_dir: checkpoint.save_dir
    default_hdfs_dir: checkpoint.save_dir
  without_effect:
    tokens are always balanced over the workers: balance_batch
    a checkpoint is removed only once a newer one is whole: del_local_ckpt_after_load

skyrl_model:
  translated:
    model.lora.rank: ROLE.lora.rank
    model.lora.alpha: {to: ROLE.lora.alpha, default: 16}
    model.lora.dropout: ROLE.lora.dropout
    model.lora.target_modules: {to: ROLE.lora.target_modules, rule: layers}
    model.lora.exclude_modules: {to: ROLE.lora.exclude_modules, rule: layers}
    model.lora.init_method:
      {to: ROLE.lora.init_method, values: {kaiming: kaiming, xavier: xavier, normal: normal}, when: .model.lora.rank}
    optimizer_config.adam_betas: {to: UPDATE.adam_betas, default: [0.9, 0.999]}
    optimizer_config.weight_decay: {to: UPDATE.weight_decay, default: 0.01}
    optimizer_config.max_grad_norm: {to: UPDATE.max_grad_norm, default: 1.0, rule: gradient_clip}
    optimizer_config.num_warmup_steps: {to: UPDATE.warmup_steps, rule: warmup, note: "in RL, from updates to steps"}
    optimizer_config.scheduler: {to: UPDATE.lr_schedule, default: constant_with_warmup, rule: schedule}
    fsdp_config.cpu_offload: ROLE.dtensor_cfg.cpu_offload
    fsdp_config.sharding_strategy:
      to: ROLE.dtensor_cfg.reshard_after_forward ROLE.dtensor_cfg.fsdp_size
      values: {FULL_SHARD: {}, SHARD_GRAD_OP: false, NO_SHARD: {ROLE.dtensor_cfg.fsdp_size: 1}}
    fsdp_config.(mixed_precision|mixed_precision.param_dtype): {to: policy.precision, rule: precision}
    sequence_parallel_size: ROLE.dtensor_cfg.context_parallel_size
    use_torch_compile: ROLE.dtensor_cfg.compile
    record_memory: {to: profile.memory, note: for the steps in profile.steps}
    (model_config_kwargs|megatron_config.model_config_kwargs).*: {to: ROLE.hf_config_overrides.*, rule: model_setting}
    megatron_config.moe_router_load_balancing_type:
      {to: ROLE.megatron_cfg.transformer_config_kwargs.moe_router_load_balancing_type, none: [none]}
    megatron_config.moe_aux_loss_coeff: {to: ROLE.megatron_cfg.transformer_config_kwargs.moe_aux_loss_coeff, none: [0]}
    megatron_config.moe_enable_routing_replay:
      {to: ALGO.router_replay, default: false}
    megatron_config.moe_router_enable_expert_bias: {to: "", rule: bias_switch, note: it must agree with the model}
    megatron_config.freeze_moe_router: {to: ROLE.frozen, rule: routers}
  without_effect:
    it tunes kernels, memory or messages: >-
      optimizer_config.offload_after_step fsdp_config.mixed_precision.(reduce|buffer)_dtype deepspeed_config*
      megatron_config.(ddp_config.*|empty_cuda_cache|optimizer_offload_to_disk.*|lora_config.merge_lora)
      megatron_config.moe_(token_dispatcher_type|grouped_gemm|per_layer_logging|router_dtype)
      megatron_config.lora_config.sequence_parallel_input_regather
    the model's own config decides it: megatron_config.moe_router_score_function language_model_only
    checkpoints have one format for both backends: >-
      megatron_config.(hf_export_config.*|dist_ckpt_*|async_dist_ckpt_*|async_save_*)
    adapters reach the engines directly: model.lora.(lora_sync_path|sync_mode|max_loras|max_cpu_loras|max_lora_rank)
    the profile section records traces: (torch_profiler_config|megatron_config.torch_profiler_config).*
    it belongs to an unsupported feature: >-
      model.fake_int4_qat.*
    it belongs to a replaced feature: megatron_config.(fp8_*|num_layers_at_*|te_precision_config_file|mtp_loss_*)
  replaced:
    training is in bf16: megatron_config.fp8
    the draft heads, from which the policy does not learn, stay as loaded: megatron_config.mtp_num_layers
  unsupported:
    no weight is trained to withstand its rounding to 4 bits: model.fake_int4_qat.enabled
    merge the adapter with `nemo-rl export`, or name its folder as the model: model.lora.init_adapter_path
    only plain LoRA is offered, on the layers in target_modules: >-
      model.lora.(train_attn|train_mlp|share_expert_adapters)=true megatron_config.lora_config.lora_type=lora
      megatron_config.lora_config.(experts_shared_outer_loras|normalize_moe_lora)
    name the weights in policy.frozen: megatron_config.freeze_dsa_indexer
    it does not train: inference_only_init

skyrl_run:
  translated:
    seed: seed
    run_name: {to: name, rule: run_name}
    project_name: {to: logger.wandb.project, rule: project}
    logger: {to: logger.wandb.enabled, rule: trackers, note: "and so for each tracker; none is on unless named"}
    (tags|logger_kwargs.tags): logger.wandb.tags
    logger_kwargs.notes: logger.wandb.notes
    logger_kwargs.group: logger.wandb.group
    logger_kwargs.entity: logger.wandb.entity
    max_training_steps: ALGO.max_num_steps
    eval_interval: {to: ALGO.val_period, none: [-1, 0]}
    ckpt_path: checkpoint.save_dir
    ckpt_interval: {to: checkpoint.save_freq, none: [-1, 0]}
    max_ckpts_to_keep: {to: checkpoint.keep_last, default: -1, none: [-1]}
    hf_save_interval: {to: checkpoint.export_freq, none: [-1, 0]}
    export_path: {to: checkpoint.export_dir, rule: export_path}
    max_tokens_per_microbatch: {to: policy.max_tokens_per_micro_batch, none: [-1]}
    micro_train_batch_size_per_gpu: {to: ALGO.micro_batch_size, rule: micro_batch, when: {.max_tokens_per_microbatch: [null, -1]}}
  without_effect:
    samples are always packed: use_sample_packing remove_microbatch_padding use_sequence_packing
    it tunes kernels, memory or messages: logprobs_chunk_size vocab_entropy_chunk_* fused_lm_head_logprob*
    these figures are always logged: enable_ray_gpu_monitor log_mfu
