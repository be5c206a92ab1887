# verl's RL trainers. ../table.py describes the form.
title: verl 0.9
entry_points: verl\.(trainer\.main_|experimental)|(^|recipe[./])dapo[./]main_dapo
packages: {verl: ""}

releases:
  "0.3":
    defaults: {actor_rollout_ref.actor.entropy_coeff: 0.001}
    unless: {actor_rollout_ref.actor.use_kl_loss: {algorithm.use_kl_in_reward: true}}
    lacks: >-
      *.use_kl_in_reward *.clip_ratio_* *.loss_agg_mode *.policy_loss.* *.norm_adv_by_std_in_grpo *.rollout.mode
      *.multi_turn.* *.lora* *.use_fused_kernels *.rollout_correction.* *.strategy=fsdp2 trainer.log_val_generations
      reward.* model_engine
    last_with: trainer.val_generations_to_log_to_wandb trainer.remove_previous_ckpt_in_save *.fsdp_config.grad_offload

spellings:
  custom_reward_function: reward.custom_reward_function
  reward_model.custom_reward_function: reward.custom_reward_function
  reward_model.: reward.reward_model.
  reward_model.model.path: reward.reward_model.model_path
  reward_model.num_workers: reward.num_workers
  reward_model.reward_manager: reward.reward_manager
  reward_model.reward_kwargs: reward.reward_kwargs
  reward_model.overlong_buffer: reward.reward_kwargs.overlong_buffer_cfg
  reward_model.sandbox_fusion: reward.sandbox_fusion
  sandbox_fusion: reward.sandbox_fusion
  critic.model.fsdp_config: critic.fsdp
  ray_init: ray_kwargs.ray_init
  ray_init.timeline_json_file: ray_kwargs.timeline_json_file
  trainer.profile_steps: global_profiler.steps
  trainer.val_generations_to_log_to_wandb: trainer.log_val_generations
  actor_rollout_ref.critic: critic
  actor_rollout_ref.rollout.tools: actor_rollout_ref.rollout.multi_turn.tool_config_path
  actor_rollout_ref.rollout.multi_turn.max_turns: actor_rollout_ref.rollout.multi_turn.max_assistant_turns
  actor_rollout_ref.actor.policy_loss.(tau_pos|tau_neg): actor_rollout_ref.actor.*
  actor_rollout_ref.actor.model_engine: model_engine
  algorithm.policy_loss_fn: actor_rollout_ref.actor.policy_loss.loss_mode

configs:
  ppo_trainer _generated_ppo_trainer dapo_trainer one_step_off_ppo_trainer fully_async_ppo_trainer: {}
  ppo_megatron_trainer dapo_megatron_trainer one_step_off_ppo_megatron_trainer fully_async_ppo_megatron_trainer megatron:
    {model_engine: megatron}
  asynchronous: {algorithm.rollout_correction.bypass_mode: true}  # what both experimental trainers' configs share
  veomni:
    {model_engine: veomni, actor_rollout_ref.actor.optim.lr_scheduler_type: cosine, critic.optim.lr_scheduler_type: cosine}
  dp hf_model rollout legacy_data reward legacy_reward_impl rollout_correction distillation transfer_queue: {}

groups:
- translated:
    entry_point: {to: ALGO.max_staleness, rule: entry_point, note: "verl's main, DAPO or asynchronous trainers, or main_generation_server"}
    model_engine: {to: policy.megatron_cfg.enabled ppo.critic.megatron_cfg.enabled, rule: backend}
    actor@actor_rollout_ref.actor: {to: policy.megatron_cfg.enabled, rule: lite_backend, note: Megatron Lite}
  without_effect:
    it concerns Hydra, Ray or how data moves between processes: >-
      hydra.* *_target_ transfer_queue.* ray_kwargs.ray_init.runtime_env* actor_rollout_ref.nccl_timeout
      critic.nccl_timeout trainer.worker_env.*
    Ray is sized to the cores that the job has: ray_kwargs.ray_init.num_cpus
    it belongs to an unsupported feature: skip.*
  unsupported:
    rollouts are always sampled: skip.*.enable
    it is no file here, and none of verl's own configs: defaults.*

- under: data
  translated:
    train_files: data.dataset_name
    val_files: data.val_dataset_name
    train_max_samples: {to: data.dataset_cfg.max_samples, none: [-1]}
    val_max_samples: {to: data.val_max_samples, none: [-1]}
    train_batch_size: {to: ALGO.num_prompts_per_step data.drop_last, default: 1024, rule: prompts, note: prompts}
    gen_batch_size: {to: ALGO.dynamic_sampling.prompts_per_round, rule: filter_round_size, when: algorithm.filter_groups.enable}
    prompt_key: {to: data.prompt_key data.answer_key, default: prompt, rule: columns}
    reward_fn_key: ALGO.env.data_source_key
    max_prompt_length: {to: data.max_prompt_length policy.max_seq_len, default: 512, rule: prompt_length}
    max_response_length: {to: generation.max_new_tokens, default: 512, rule: response_length}
    truncation:  # main_generation_server sends each row's messages to the engine as they are
      {to: data.overlong_prompts, default: error, when: [&trainers {ALGO: [grpo, ppo, distill, eval]}, "!.filter_overlong_prompts"]}
    filter_overlong_prompts: {to: data.overlong_prompts, values: {true: drop, false: {}}, when: *trainers}
    output_path: {to: "", rule: output_path, note: "`nemo-rl generate` prints its rows"}
    image_key: {to: data.image_key, none: [images]}
    video_key: {to: data.video_key, none: [videos]}
    mm_processor_kwargs.*: policy.processor_kwargs.*
    shuffle: data.shuffle
    seed: data.dataset_cfg.seed
    tokenizer: {to: policy.tokenizer_name, when: *trainers}
    trust_remote_code: {to: policy.trust_remote_code, values: {true: true, false: {}}}
    chat_template: {to: policy.chat_template, when: *trainers}
    apply_chat_template_kwargs.*: {to: policy.chat_template_kwargs.*, when: *trainers}
    custom_cls.path: {to: data.dataset_class data.dataset_kwargs, rule: dataset_class, when: *trainers}
    custom_cls.name: {part: data.dataset_kwargs}
    sampler.class_path: {to: data.sampler data.sampler_kwargs, rule: sampler_class, when: *trainers}
    sampler.class_name: {part: data.sampler_kwargs}
    "*": {to: data.dataset_kwargs, rule: class_option, note: "a key of your own, for your data set or sampler"}
  without_effect:
    rows are read and tokenised before the first step: use_shm dataloader_num_workers filter_overlong_prompts_workers
    validation takes its rows at once, and their order changes no figure: val_batch_size validation_shuffle
    rewards and reward models always get the messages: return_(raw_input_ids|raw_chat|full_prompt)
    tools come from the keys under multi_turn: tool_config_path function_tool_path
    the model's processor prepares images: image_patch_size return_multi_modal_inputs
    it is empty: apply_chat_template_kwargs mm_processor_kwargs
  unsupported:
    sound is not read: audio_key=audios
    write the rows with data.dataset_class: datagen.(path|name)

- {include: "../shared.yaml:verl_model", under: {actor_rollout_ref.model: policy, critic.model: critic}}
- {include: "../shared.yaml:verl_optimizer", under: {actor_rollout_ref.actor.optim: policy, critic.optim: critic}}
- include: ../shared.yaml:megatron_optimizer
  under: {actor_rollout_ref.actor.optim(|.override_optimizer_config): policy, critic.optim(|.override_optimizer_config): critic}
- {include: "../shared.yaml:fsdp", under: {actor_rollout_ref.actor.fsdp_config: policy, critic.fsdp: critic}}
- {include: "../shared.yaml:verl_fsdp", under: {actor_rollout_ref.actor.fsdp_config: policy, critic.fsdp: critic}}
- {include: "../shared.yaml:megatron_sizes", under: {actor_rollout_ref.actor.megatron: policy, critic.megatron: critic}}
- {include: "../shared.yaml:verl_megatron", under: {actor_rollout_ref.actor.megatron: policy, critic.megatron: critic}}
- include: ../shared.yaml:transformer_config
  under: {actor_rollout_ref.actor.megatron.override_transformer_config: policy, critic.megatron.override_transformer_config: critic}
- include: ../shared.yaml:verl_transformer_config
  under: {actor_rollout_ref.actor.megatron.override_transformer_config: policy, critic.megatron.override_transformer_config: critic}
- include: ../shared.yaml:verl_veomni
  under: {actor_rollout_ref.actor.veomni: policy, critic.veomni: critic}
  when: {model_engine: [veomni]}
- include: ../shared.yaml:verl_turbo
  under: actor_rollout_ref.actor.fsdp_config.turbo_config
  when: {actor_rollout_ref.actor.strategy: [fsdp_turbo]}
- include: ../shared.yaml:verl_turbo
  under: {critic.fsdp.turbo_config: critic}
  when: {critic.strategy: [fsdp_turbo]}
- {include: "../shared.yaml:verl_lite", under: actor_rollout_ref.actor.engine}
- {include: "../shared.yaml:verl_checkpoint", under: actor_rollout_ref.actor.checkpoint}

- under: {actor_rollout_ref.actor: policy, critic: critic}
  translated:
    strategy:
      {to: ROLE.megatron_cfg.enabled, values: {fsdp: false, fsdp2: false, fsdp_turbo: false, veomni: false, megatron: true}}
    ppo_mini_batch_size: {to: UPDATE.global_batch_size, default: 256, rule: samples, note: "prompts, times rollout.n"}
    ppo_micro_batch_size_per_gpu: {to: UPDATE.micro_batch_size, rule: micro_batch}
    ppo_micro_batch_size: {to: UPDATE.micro_batch_size, rule: micro_batch, note: shared out among the replicas}
    use_dynamic_bsz: {part: ROLE.max_tokens_per_micro_batch}
    ppo_max_token_len_per_gpu: {to: ROLE.max_tokens_per_micro_batch, default: 16384, rule: token_budget}
    ppo_epochs: {to: UPDATE.num_epochs_per_step, default: 1, rule: epochs}
    grad_clip: {to: UPDATE.max_grad_norm, rule: actor_clip}
    ulysses_sequence_parallel_size: {to: ROLE.dtensor_cfg.context_parallel_size, none: [1]}
  without_effect:
    it follows rollout.n: rollout_n
    all seeds derive from `seed`: data_loader_seed
    it belongs to a backend that `strategy` refuses: torchtitan.*
    it tunes kernels, memory or messages: >-
      use_torch_compile use_fused_kernels entropy_from_logits_* entropy_checkpointing pad_to_length use_prefix_grouper
      use_remove_padding load_weight
    a pass without gradients uses the training budget: forward_(max_token_len_per_gpu|micro_batch_size*)

- under: actor_rollout_ref.actor
  translated:
    shuffle: {to: ALGO.shuffle_updates, default: false, rule: shuffle}
    policy_loss.loss_mode:
      to: ALGO.loss.name
      default: vanilla
      rule: loss
      note: vanilla is dual_clip here
    clip_ratio: {to: ALGO.clip_ratio, rule: clip_ratio, note: only where clip_ratio_low or clip_ratio_high is null}
    clip_ratio_low: {part: ALGO.loss.clip_low ALGO.clip_ratio ALGO.loss.min_ratio, default: 0.2}
    clip_ratio_high: {part: ALGO.loss.clip_high ALGO.clip_ratio ALGO.loss.max_ratio, default: 0.2}
    clip_ratio_c:
      to: ALGO.loss.dual_clip_ratio ALGO.loss.ratio_cap
      rule: ratio_bound
      when: {.policy_loss.loss_mode: [vanilla, bypass_mode, dppo_tv, dppo_kl]}
    policy_loss.dro_beta: {to: ALGO.loss.dro_beta, when: {.policy_loss.loss_mode: [dro]}}
    tau_pos: {to: ALGO.loss.tau_pos, when: {.policy_loss.loss_mode: [sapo]}}
    tau_neg: {to: ALGO.loss.tau_neg, when: {.policy_loss.loss_mode: [sapo]}}
    policy_loss.clip_cov_ratio: {to: ALGO.loss.cov_fraction, when: {.policy_loss.loss_mode: [clip_cov]}}
    policy_loss.clip_cov_lb: {to: ALGO.loss.cov_min, when: {.policy_loss.loss_mode: [clip_cov]}}
    policy_loss.clip_cov_ub: {to: ALGO.loss.cov_max, when: {.policy_loss.loss_mode: [clip_cov]}}
    policy_loss.kl_cov_ratio: {to: ALGO.loss.cov_fraction, when: {.policy_loss.loss_mode: [kl_cov]}}
    policy_loss.ppo_kl_coef: {to: ALGO.loss.cov_kl_coeff, when: {.policy_loss.loss_mode: [kl_cov]}}
    loss_agg_mode:
      {to: ALGO.loss.aggregation ALGO.loss.penalty_aggregation, default: token-mean, rule: aggregation, note: over the whole update}
    loss_scale_factor: {to: ALGO.loss.normalizer, when: {.loss_agg_mode: [seq-mean-token-sum-norm]}}
    entropy_coeff: {to: ALGO.entropy_coeff, default: 0}
    freeze_vision_tower: policy.freeze_vision_tower
    use_kl_loss: {part: ALGO.kl_coeff, default: false}
    kl_loss_coef: {to: ALGO.kl_coeff, default: 0.001, when: .use_kl_loss}
    kl_loss_type: {to: ALGO.kl_estimator, rule: kl_estimator, when: .use_kl_loss}
    tis_imp_ratio_cap: {to: ALGO.importance_sampling.level ALGO.importance_sampling.max, rule: token_cap}
    router_replay.mode: {to: ALGO.router_replay, rule: replay_mode, note: "R3, or R2 with one update in a step"}
    profiler.ranks: {to: profile.ranks, none: [[]], when: "!.profiler.all_ranks"}
    profiler.all_ranks: {to: profile.ranks, values: {true: {profile.ranks: null}, false: {}}}
  without_effect:
    it is computed where it is needed: calculate_entropy calculate_sum_pi_squared
    in verl too, algorithm.rollout_correction.bypass_mode alone decides it: use_rollout_log_probs
    it belongs to an unsupported feature: qat.*
    routes travel with their samples: router_replay.*
  unsupported:
    training is in bf16, fp16 or fp32: qat.enable

- under: critic
  translated:
    cliprange_value: ppo.value_clip_ratio
    (shuffle|loss_agg_mode|loss_scale_factor): {to: ppo.critic, rule: as_the_actor, note: it must be the actor's}
    enable: {to: ppo.critic, rule: has_a_critic, note: "there is one with gae, and only then"}
  without_effect:
    the critic reads the policy's tokens: model.(tokenizer_path|custom_chat_template)
    the critic is saved with the policy: checkpoint.*

- under: actor_rollout_ref
  translated:
    model.tokenizer_path: policy.tokenizer_name
    model.custom_chat_template: {to: policy.chat_template, when: *trainers}
    hybrid_engine: {to: generation.cluster.num_nodes generation.cluster.gpus_per_node, rule: own_devices}
    ref.(fsdp_config|megatron).param_offload: policy.offload.reference
  without_effect:
    the reference has the policy's layout and budget: >-
      ref.(strategy|rollout_n|use_torch_compile|log_prob_*|fsdp_config.*|megatron.*|entropy_*|pad_to_length|load_weight)
      ref.(ulysses_sequence_parallel_size|optim.*|torchtitan.*|veomni.*|router_replay.*)
    a pass without gradients uses the training budget: rollout.log_prob_*
  unsupported:
    the reference is the initial policy: ref.model.path

- {include: "../shared.yaml:engine", under: actor_rollout_ref.rollout}
- under: actor_rollout_ref.rollout
  translated:
    name:
      to: generation.backend
      values: {vllm: auto, sglang: sglang, hf: builtin, trtllm: auto}
      note: auto is vLLM on GPUs
    n: {to: ALGO.num_generations_per_prompt, default: 1}
    temperature: {to: generation.temperature, default: 1.0, when: "!trainer.val_only"}
    top_p: {to: generation.top_p, when: "!trainer.val_only"}
    top_k: {to: generation.top_k, none: [-1, 0], rule: top_k, when: "!trainer.val_only"}
    repetition_penalty: {to: generation.repetition_penalty, when: *trainers}
    ignore_eos: {to: generation.ignore_eos, when: *trainers}
    enable_rollout_routing_replay:
      {to: ALGO.router_replay, default: false, rule: replay, note: also on with router_replay.mode=R3}
    use_fire_sampling: ALGO.fire.enabled
    seed: seed
    (prompt_length|response_length|max_response_length): {to: generation.max_new_tokens, rule: own_length}
    dtype: {to: ENGINE.dtype, values: {bfloat16: auto, float16: float16, float32: float32, auto: auto}}
    free_cache_engine: generation.offload
    tensor_model_parallel_size: {to: ENGINE.tensor_parallel_size, default: 2, when: {.name: [null, vllm, sglang, trtllm]}}
    pipeline_model_parallel_size: ENGINE.pipeline_parallel_size
    expert_parallel_size: {to: ENGINE.expert_parallel_size, rule: experts}
    (update_weights_bucket_megabytes|checkpoint_engine.update_weights_bucket_megabytes): generation.sync_bucket_mib
    engine_kwargs.vllm.*: generation.vllm_cfg.engine_kwargs.*
    engine_kwargs.sglang.disable_radix_cache: {to: generation.sglang_cfg.enable_prefix_caching, values: {true: false, false: true}}
    engine_kwargs.sglang.disable_cuda_graph: generation.sglang_cfg.enforce_eager
    engine_kwargs.sglang.max_running_requests: {to: generation.max_num_seqs, when: {.name: [sglang]}}
    engine_kwargs.sglang.*: generation.sglang_cfg.engine_kwargs.*
    (nnodes|n_gpus_per_node): {part: generation.cluster}
    val_kwargs.n: ALGO.val_generation.num_generations_per_prompt
    val_kwargs.temperature: {to: ALGO.val_generation.temperature, default: 0}
    val_kwargs.top_p: ALGO.val_generation.top_p
    val_kwargs.top_k: {to: ALGO.val_generation.top_k, none: [-1, 0]}
    multi_turn.enable: {part: ALGO.env.max_turns, default: false}
    multi_turn.(tool_config_path|function_tool_path): {to: ALGO.env.tools ALGO.env.max_turns, rule: tools}
    multi_turn.(max_assistant_turns|max_user_turns): {part: ALGO.env.max_turns}
    multi_turn.max_tool_response_length: {part: ALGO.env.max_observation_chars, default: 256}
    multi_turn.tool_response_truncate_side: {part: ALGO.env.long_observations, default: middle}
    multi_turn.use_inference_chat_template: {part: ALGO.env.turn_format, default: false}
    multi_turn.(enable_tokenization_sanity_check|tokenization_sanity_check_mode): {part: ALGO.env.check_tokens}
    multi_turn.max_parallel_calls: {part: ALGO.env.max_calls_per_turn, default: 1, note: a later call gets an error}
    multi_turn.completion_callback: {to: ALGO.env.on_turn, rule: callback, note: "as PATH.py:NAME, in our form"}
    agent.default_agent_loop: {to: "", values: {single_turn_agent: {}, tool_agent: {}}}
  without_effect:
    requests are always served as they come: mode scheduling_policy router_config_path agent.num_workers
    there are as many replicas as the engines' GPUs allow: data_parallel_size disaggregation.*
    a replica's tensor-parallel workers share out the experts, or split each: moe_tensor_parallel_size
    it tunes kernels, memory or messages: >-
      cudagraph_capture_sizes layered_summon multi_stage_wake_up checkpoint_engine.* full_determinism limit_images
      standalone_gpu_memory_utilization engine_kwargs.trtllm* enable_sleep_mode engine_kwargs.sglang.enable_memory_saver
    policy.max_seq_len bounds a prompt and its response: engine_kwargs.vllm.max_model_len engine_kwargs.sglang.context_length
    in verl too, the temperature alone decides it: val_kwargs.do_sample
    the sampler's log-probs are always kept: calculate_log_probs
    it adds to the logs, and rollouts are in the run folder here: trace.* prometheus.* moe_load_balance_metrics_interval
    the form of a call is read from the chat template: multi_turn.format
    it belongs to a feature with a key of its own: quantization_config_file mtp* qat*
  replaced:
    the engine computes in bf16, fp16 or fp32: quantization engine_kwargs.(vllm|sglang).kv_cache_dtype=auto
  unsupported:
    training needs samples: do_sample=true
    no response is dropped for being slow: over_sample_rate
    set rollout.n: multi_turn.num_repeat_rollouts
    such a class imports verl; docs/from_verl.md shows its rewrite as env.user.function: >-
      interactions multi_turn.interaction_config_path
    such a class imports verl; docs/from_verl.md shows its rewrite as env.agent: >-
      agent.(agent_loop_config_path|agent_loop_manager_class|custom_async_server.*)

- under: reward
  translated:
    custom_reward_function.path: {to: ALGO.env.reward ALGO.env.reward_timeout, default: null, always: true, rule: reward}
    custom_reward_function.name: {part: ALGO.env.reward, default: compute_score}
    custom_reward_function.reward_kwargs.*: {to: ALGO.env.reward_kwargs.*, when: .custom_reward_function.path}
    num_workers: ALGO.env.num_workers
    (reward_manager|reward_manager.name): {to: ALGO.env.reward_scope, rule: scope}
    (reward_kwargs|reward_model).max_rpm: ALGO.env.max_calls_per_minute
    reward_kwargs.overlong_buffer_cfg.enable: {to: ALGO.shaping.overlong_buffer, rule: overlong}
    reward_kwargs.(overlong_buffer_cfg.len|max_resp_len): {part: ALGO.shaping.overlong_buffer}
    reward_kwargs.overlong_buffer_cfg.penalty_factor: {part: ALGO.shaping.overlong_penalty, default: 1.0}
    sandbox_fusion.(url|max_concurrent|memory_limit_mb): {part: ALGO.env.reward_kwargs}
    reward_model.enable: {part: ALGO.env.reward, default: false}
    reward_model.(model_path|reward_format): {part: ALGO.env.reward}
    reward_model.model.external_lib: {to: plugins, rule: plugins, when: .reward_model.enable}
    reward_model.model.fsdp_config.param_offload: {to: policy.offload.reward_model, when: .reward_model.enable}
    reward_model.model.trust_remote_code:
      {to: policy.trust_remote_code, values: {true: true, false: {}}, when: .reward_model.enable}
    reward_model.enable_resource_pool: {part: ALGO.env.cluster}
    reward_model.nnodes: {to: ALGO.env.cluster.num_nodes, when: [.reward_model.enable, .reward_model.enable_resource_pool]}
    reward_model.n_gpus_per_node:
      {to: ALGO.env.cluster.gpus_per_node, default: 8, when: [.reward_model.enable, .reward_model.enable_resource_pool]}
  without_effect:
    the length penalty is always logged: reward_kwargs.overlong_buffer_cfg.log
    rewards are always computed while others are sampled: reward_model.(launch_reward_fn_async|use_reward_loop)
    a reward model reads the messages through its own tokenizer and template: reward_model.model.input_tokenizer
    a reward model has the policy's budget, and its layout if that fits: >-
      reward_model.(strategy|rollout.*|megatron.*|micro_batch_size*|forward_max_token_len_per_gpu|use_dynamic_bsz)
      reward_model.(ulysses_sequence_parallel_size|max_length)
      reward_model.model.(use_shm|use_remove_padding|use_fused_kernels|fsdp_config.*)
    it belongs to an unsupported feature: reward_manager.module.name
  unsupported:
    such a class imports verl; docs/from_verl.md shows its rewrite as a reward function: >-
      reward_manager.source=register reward_manager.module.path reward_model.reward_loop_*

- under: algorithm
  translated:
    adv_estimator:
      to: ALGO.advantage.name
      default: gae
      rule: estimator
      values:
        {gae: gae, grpo: grpo, grpo_vectorized: grpo, rloo: rloo, rloo_vectorized: rloo, remax: remax, opo: opo,
         gpg: gpg, reinforce_plus_plus: reinforce++, reinforce_plus_plus_baseline: reinforce++_baseline,
         gdpo: gdpo, grpo_passk: pass_at_k, optimal_token_baseline: otb, tir_optimal_token_baseline: otb}
      note: gae is run by `nemo-rl ppo`; with rollout.n=1, grpo and rloo take the reward as it is
    gamma: {to: ALGO.advantage.gamma, when: {.adv_estimator: [gae, reinforce_plus_plus]}}
    lam: {to: ALGO.advantage.lam, when: {.adv_estimator: [gae]}}
    norm_adv_by_std_in_grpo: {to: ALGO.advantage.normalize, when: {.adv_estimator: [grpo, grpo_vectorized, grpo_passk, gdpo]}}
    gdpo_reward_keys: {to: ALGO.advantage.parts, rule: reward_parts, when: {.adv_estimator: [gdpo]}}
    gdpo_reward_weights: {part: ALGO.advantage.parts}
    use_kl_in_reward: {part: ALGO.kl_reward.coeff, default: false}
    kl_ctrl.kl_coef: {to: ALGO.kl_reward.coeff, default: 0.001, when: .use_kl_in_reward}
    kl_penalty: {to: ALGO.kl_reward.estimator, rule: kl_estimator, when: .use_kl_in_reward}
    kl_ctrl.type: {to: ALGO.kl_reward.target, default: fixed, values: {fixed: {}, adaptive: {}}, when: .use_kl_in_reward}
    kl_ctrl.target_kl: {to: ALGO.kl_reward.target, default: 0.1, when: [.use_kl_in_reward, .kl_ctrl.type: [adaptive]]}
    kl_ctrl.horizon: {to: ALGO.kl_reward.horizon, when: [.use_kl_in_reward, .kl_ctrl.type: [adaptive]]}
    use_pf_ppo: {part: ALGO.resampling.method, default: false}
    pf_ppo.reweight_method: {to: ALGO.resampling.method, default: pow, when: [.use_pf_ppo, .adv_estimator: [gae]]}
    pf_ppo.weight_pow: {to: ALGO.resampling.power, when: [.use_pf_ppo, .adv_estimator: [gae]]}
    filter_groups.enable: {to: ALGO.dynamic_sampling.mode, default: false, rule: filter_mode}
    filter_groups.metric: {to: ALGO.dynamic_sampling.metric, rule: filter_metric, when: .filter_groups.enable}
    filter_groups.max_num_gen_batches:
      to: ALGO.dynamic_sampling.max_rounds
      default: 0
      rule: filter_rounds
      when: .filter_groups.enable
      note: "no limit is 1000; a step then trains on what it has found"
    rollout_correction.bypass_mode: {to: ALGO.loss.anchor, values: {true: sampler, false: {}}}
  without_effect:
    it tunes kernels, memory or messages: filter_groups.max_inflight_gen_batches

- under: (algorithm|actor_rollout_ref.actor.policy_loss).rollout_correction
  translated:
    rollout_is: {to: ALGO.importance_sampling.level, rule: importance_weights}
    rollout_is_threshold: {part: ALGO.importance_sampling.max, default: 2.0}
    rollout_is_batch_normalize: {part: ALGO.importance_sampling.normalize}
    rollout_rs: {to: ALGO.rejection, rule: rejection, note: "verl bounds the inverse of our ratio"}
    rollout_rs_threshold: {part: ALGO.rejection}
  unsupported:
    set ALGO.rejection.every_token_ratio: rollout_token_veto_threshold
    write both bounds in rollout_rs_threshold: rollout_rs_threshold_lower
- translated:
    actor_rollout_ref.actor.policy_loss.rollout_correction.loss_type: {part: ALGO.loss.name}
  without_effect:
    in verl too, it counts only under the actor's policy_loss.rollout_correction: algorithm.rollout_correction.loss_type
    in verl too, it counts only under `algorithm`: actor_rollout_ref.actor.policy_loss.rollout_correction.bypass_mode

- under: trainer
  translated:
    total_epochs: {to: ALGO.max_num_epochs, default: 30}
    n_gpus_per_node: {to: cluster.gpus_per_node, default: 8, when: {.device: [null, cuda]}}
    use_v1: {part: ALGO.rejection.drops, default: true}
    val_before_train: ALGO.val_at_start
    val_only: {part: eval, note: the run is `nemo-rl eval`}
    critic_warmup: {to: ppo.critic_warmup, rule: warm_critic, note: verl names the policy's first step}
    log_val_generations: {to: logger.num_samples, none: [0]}
    max_actor_ckpt_to_keep: {to: checkpoint.keep_last, default: null}
  without_effect:
    the critic is saved with the policy: max_critic_ckpt_to_keep
    rollouts and validation's responses are always written to the run folder: rollout_data_dir validation_data_dir
    it concerns Hydra, Ray or how data moves between processes: ray_wait_register_center_timeout use_legacy_worker_impl
    a signal or checkpoint.time_limit_minutes saves and stops a run: esi_redundant_time
    it belongs to an unsupported feature: v1.*
  unsupported:
    set max_staleness and generation.cluster: v1.trainer_mode=sync
    such a class imports verl: checkpoint_callback_class v1.sampler.custom_sampler.path
- {include: "../shared.yaml:verl_trainer", under: trainer}

- translated:
    global_profiler.steps: profile.steps
    global_profiler.tool:
      {to: profile.tool profile.memory, values: {nsys: nsight, torch: torch, torch_memory: {profile.memory: true}}}
    ray_kwargs.timeline_json_file: {to: profile.ray_timeline, rule: switch, note: for the steps in profile.steps}
    rollout.(nnodes|n_gpus_per_node): {part: generation.cluster}
  without_effect:
    "`profile` records all roles into the run folder, and nsys takes its options on its own command line": >-
      global_profiler.* (actor_rollout_ref|critic|reward.reward_model).profiler.* trainer.npu_profile.*
      actor_rollout_ref.(actor|ref|rollout).profiler.* trainer.(controller|worker)_nsight_options.*
    verl does not read it: rollout.n

- translated:
    async_training.staleness_threshold: {to: ALGO.max_staleness, default: 0.1, rule: staleness}
    async_training.trigger_parameter_sync_step:
      {to: ALGO.num_prompts_per_step, default: 4, rule: sync_period, note: a step here lasts from one sync to the next}
    async_training.require_batches: {part: ALGO.num_prompts_per_step, default: 1}
    async_training.partial_rollout: {part: ALGO.max_staleness, default: true}
    rollout.total_rollout_steps: {to: ALGO.max_num_steps, default: 100, rule: run_length, note: prompts}
  without_effect:
    the engines keep their own GPUs, sample all of a step's prompts at once, and validate: >-
      async_training.(use_trainer_do_validate|use_dynamic_resource_scheduling|dynamic_schedule_*)
      async_training.concurrent_samples_per_replica

# These come last, because without the task's rewards they replace the actor's loss.
- under: distillation
  translated:
    enabled: {part: distill, default: false, note: the run is `nemo-rl distill`}
- under: distillation
  when: {ALGO: [distill]}
  translated:
    teacher_models.*.model_path: {to: distill.teacher.model_name, rule: teacher}
    nnodes: {to: distill.teacher.cluster.num_nodes distill.teacher.cluster.gpus_per_node, none: [0], rule: teacher_devices}
    n_gpus_per_node: {part: distill.teacher.cluster.gpus_per_node, default: 8}
    distillation_loss.loss_mode: {to: distill.teacher.estimator, default: k3, rule: teacher_loss}
    distillation_loss.use_policy_gradient: {part: distill.teacher.estimator, default: false}
    distillation_loss.use_task_rewards: {part: distill.env.reward, default: true}
    distillation_loss.distillation_loss_coef: {part: distill.teacher.coeff, default: 1.0}
    distillation_loss.topk: {part: distill.teacher.top_k, default: 32}
    distillation_loss.loss_max_clamp: {part: distill.teacher.clip}
    distillation_loss.log_prob_min_clamp: {part: distill.teacher.min_logprob}
    distillation_loss.(clip_ratio_low|clip_ratio_high): {part: distill.clip_ratio, default: 0.2}
  without_effect:
    the teacher is scored by the trainer's code, with the policy's layout and budget: >-
      teacher_models.*.inference.* teacher_models.*.num_replicas distillation_loss.(use_chunked_topk|chunked_topk_chunk_size)
    there is one teacher: teacher_key teacher_models.*.key
    in verl too, clip_ratio_low and clip_ratio_high take its place: distillation_loss.clip_ratio
  unsupported:
    verl has no other either: distillation_loss.policy_loss_mode=vanilla
