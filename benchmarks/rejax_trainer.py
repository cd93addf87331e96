"""Rejax at its best on the work of `trainers.py`: the whole training is one compiled function.

Its networks, env steps and updates are its own. Its replay sampler ranks the whole buffer for each batch, and its
off-policy loop cannot update every fourth frame, so those two are replaced. Compiling is left out of its time.
"""

import os
import time
import warnings


def train_rejax(algorithm: str, ours: dict, frames: int, seed: int, cores: int, episodes: int) -> dict:
    if hasattr(os, "sched_setaffinity"):  # On one core, XLA hands no work between threads.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = (
        f"--xla_cpu_prefer_vector_width=512 --xla_cpu_multi_thread_eigen={str(cores > 1).lower()}"
    )
    warnings.filterwarnings("ignore", "Explicitly requested dtype")
    import jax
    from rejax.evaluate import evaluate

    peer, train = {"ppo": _ppo, "dqn": _dqn, "sac": _sac}[algorithm](ours, frames)
    state = jax.block_until_ready(jax.jit(peer.init_state)(jax.random.PRNGKey(seed)))
    compiled = jax.jit(train).lower(state).compile()
    start = time.perf_counter()
    state = jax.block_until_ready(compiled(state))
    seconds = time.perf_counter() - start
    _, returns = evaluate(
        peer.make_act(state), jax.random.PRNGKey(seed + 1000), peer.env, peer.env_params, episodes
    )
    return {"frames": int(state.global_step), "train_seconds": seconds, "return": float(returns.mean())}


def _repeated(times, step, state):
    import jax

    return jax.lax.fori_loop(0, times, lambda _, state: step(state), state)


def _ppo(ours, frames):
    import rejax

    envs, steps = ours["num_envs"], ours["rollout_steps"]
    peer = rejax.PPO.create(
        env="CartPole-v1",
        total_timesteps=frames,
        num_envs=envs,
        num_steps=steps,
        num_epochs=ours["epochs"],
        num_minibatches=envs * steps // ours["minibatch_size"],
        learning_rate=ours["lr"],
        ent_coef=0.0,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    )
    return peer, lambda state: _repeated(frames // (envs * steps), peer.train_iteration, state)


def _replay_options(ours, frames):
    sizes = {"total_timesteps": frames, "buffer_size": frames, "batch_size": ours["batch_size"]}
    return sizes | {"fill_buffer": ours["warmup_frames"], "learning_rate": ours["lr"]}


def _dqn(ours, frames):
    import rejax

    period = round(1 / ours["updates_per_frame"])
    peer = rejax.DQN.create(
        env="CartPole-v1",
        ddqn=False,
        target_update_freq=ours["target_every"] * period,
        polyak=0.0,
        max_grad_norm=10.0,
        agent_kwargs={"activation": "relu"},
        **_replay_options(ours, frames),
    )
    peer = peer.replace(agent=peer.agent.clone(hidden_layer_sizes=ours["hidden"]))

    def collect(state):
        return peer.collect_transitions(state, peer.epsilon_schedule(state.global_step))

    return peer, _off_policy(peer, collect, period, "q_ts", "q_target_params")


def _sac(ours, frames):
    import rejax

    options = _replay_options(ours, frames)
    peer = rejax.SAC.create(env="Pendulum-v1", polyak=0.995, hidden_layer_sizes=ours["hidden"], **options)
    return peer, _off_policy(peer, peer.collect_transitions, 1, "critic_ts", "critic_target_params")


def _off_policy(peer, collect, period, online, target):
    """Fills the buffer, and then takes `period` frames for each update."""
    import jax

    def take_frame(state):
        state, step = collect(state)
        return state.replace(replay_buffer=state.replay_buffer.extend(step))

    def take_frames_and_update(state):
        before = state.global_step
        state = _repeated(period, take_frame, state)
        (rng, key), buffer = jax.random.split(state.rng), state.replay_buffer
        rows = jax.random.randint(key, (peer.batch_size,), 0, buffer.num_entries)
        state = peer.update(state.replace(rng=rng), jax.tree.map(lambda column: column[rows], buffer.data))
        weights = getattr(state, online).params, getattr(state, target)
        return state.replace(**{target: peer.maybe_update_target_params(*weights, state.global_step, before)})

    updates = (peer.total_timesteps - peer.fill_buffer) // period
    return lambda state: _repeated(
        updates, take_frames_and_update, _repeated(peer.fill_buffer, take_frame, state)
    )
