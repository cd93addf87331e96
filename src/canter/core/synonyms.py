"""What other libraries call canter's settings, for the hint that follows an unknown flag."""

from collections.abc import Collection

from canter.core.errors import suggest

_OTHER_NAMES = {
    "lr": "learning_rate learn_rate step_size q_lr critic_lr",
    "actor_lr": "policy_lr actor_learning_rate",
    "lr_schedule": "anneal_lr lr_scheduler_type",
    "frames": "n_timesteps total_timesteps num_timesteps timesteps time_steps total_frames total_steps steps "
    "num_frames max_steps episodes num_episodes",
    "num_envs": "n_envs nenvs envs",
    "workers": "num_workers n_workers num_env_runners n_jobs jobs",
    "threads": "num_threads n_threads",
    "rollout_steps": "n_steps num_steps train_freq train_frequency horizon rollout_length frames_per_batch",
    "n_step": "n_steps",
    "minibatch_size": "batch_size num_minibatches mini_batch_size",
    "batch_size": "minibatch_size train_batch_size",
    "epochs": "n_epochs num_epochs update_epochs ppo_epochs num_sgd_iter",
    "entropy_coeff": "ent_coef entropy_coef",
    "alpha": "ent_coef entropy_coef entropy_coeff",
    "critic_coeff": "vf_coef value_coef vf_loss_coeff",
    "clip_epsilon": "clip_range clip_coef clip_param clip",
    "gae_lambda": "lambda lam lmbda",
    "gamma": "discount discount_factor",
    "hidden": "net_arch hidden_sizes hidden_size layers num_cells fcnet_hiddens policy_kwargs",
    "activation": "activation_fn",
    "max_grad_norm": "grad_clip clip_grad_norm",
    "warmup_frames": "learning_starts init_random_frames start_steps",
    "updates_per_frame": "gradient_steps utd_ratio replay_ratio",
    "buffer_size": "replay_size capacity memory_size",
    "target_every": "target_update_interval target_network_frequency",
    "initial_epsilon": "exploration_initial_eps start_e eps_start",
    "final_epsilon": "exploration_final_eps end_e eps_end",
    "epsilon_frames": "exploration_fraction",
    "env_args": "env_kwargs env_config",
    "wrappers": "env_wrapper wrapper wrapper_class",
    "frame_stack": "n_stack num_stack stack_size vec_frame_stack",
    "her": "replay_buffer_class hindsight",
    "track": "wandb mlflow report_to",
    "init_from": "trained_agent pretrained load",
    "device": "cuda gpu cpu",
    "eval_every": "eval_freq eval_interval",
    "eval_episodes": "n_eval_episodes",
    "checkpoint_every": "save_freq save_interval save_every",
    "log_every": "log_interval",
    "stop_at": "reward_threshold target_reward",
    "tensorboard": "tensorboard_log",
    "normalize_observations": "normalize norm_obs",
    "normalize_rewards": "normalize norm_reward",
    "recurrent": "lstm use_lstm rnn",
    "group_size": "num_generations",
    "max_new_tokens": "max_completion_length max_tokens",
    "kl_coef": "beta",
    "simulations": "num_simulations",
    "out": "output output_dir out_dir log_dir logdir log_folder save_path exp_name run_name",
}
_LEAST_LIKENESS = 0.7  # There are so many settings that a lower one finds some for any word.


def setting_hint(name: str, settings: Collection[str]) -> str:
    """A sentence with the flags that `name` may stand for, led by a space; empty when there is none."""
    known = [*settings, "out", "config", "seeds"]
    meant = [own for own in known if name.lower() in _OTHER_NAMES.get(own, "").split()]
    hint = f" Did you mean {' or '.join(meant)}?" if meant else suggest(name, known, _LEAST_LIKENESS)
    return hint.replace("_", "-").replace("mean ", "mean --").replace(" or ", " or --")
