"""Tree search beside mctx with pgx: 256 games of Connect Four at once, on one core.

Both search the same mid-game positions with the same weights, and with root noise, as self-play does.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import threadpoolctl
import torch
from torch import nn

from benchmarks.harness import Group, Workload

GAMES, ACTIONS, OPENING_MOVES = 256, 7, 6  # No game of six moves is over.
TARGETS = {("constant", 32): 3, ("constant", 200): 6, ("MLP", 32): 1, ("MLP", 200): 2}


def ours(
    rule: str, network: nn.Sequential | None, simulations: int, openings: np.ndarray
) -> Callable[[], object]:
    from canter import search

    def constant(observation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((len(observation), ACTIONS), np.float32), np.zeros(len(observation), np.float32)

    game, rng = search.ConnectFour(), np.random.default_rng(0)
    states = np.concatenate([search.replay(game, moves) for moves in openings])
    return lambda: search.search(
        game, states, network or constant, simulations, getattr(search, rule)(), explore=rng
    )


def theirs(
    rule: str, network: nn.Sequential | None, simulations: int, openings: np.ndarray
) -> Callable[[], object]:
    import jax
    import jax.numpy as jnp
    import mctx
    import pgx

    env = pgx.make("connect_four")
    step = jax.jit(jax.vmap(env.step))
    linears = [layer for layer in network or () if isinstance(layer, nn.Linear)]
    weights = [
        (jnp.array(layer.weight.detach().numpy().T), jnp.array(layer.bias.detach().numpy()))
        for layer in linears
    ]

    def evaluate(weights: Any, state: Any) -> tuple[Any, Any]:
        x = jnp.zeros((GAMES, ACTIONS + 1))
        if weights:  # pgx has the top row first, and the planes last.
            x = state.observation[:, ::-1].transpose(0, 3, 1, 2).reshape(GAMES, -1).astype(jnp.float32)
            for index, (weight, bias) in enumerate(weights):
                x = (jax.nn.relu(x) if index else x) @ weight + bias
        return jnp.where(state.legal_action_mask, x[:, :-1], -1e9), x[:, -1]

    def expand(weights: Any, key: Any, action: Any, state: Any) -> tuple[Any, Any]:
        following = step(state, action)
        logits, value = evaluate(weights, following)
        running = ~following.terminated
        reward = following.rewards[jnp.arange(GAMES), state.current_player]
        output = mctx.RecurrentFnOutput(
            reward=reward, discount=-1.0 * running, prior_logits=logits, value=value * running
        )
        return output, following

    @jax.jit
    def run(weights: Any, key: Any, state: Any) -> Any:
        logits, value = evaluate(weights, state)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
        policy = mctx.gumbel_muzero_policy if rule == "Gumbel" else mctx.muzero_policy
        found = policy(weights, key, root, expand, simulations, invalid_actions=~state.legal_action_mask)
        return found.action, found.action_weights

    key = jax.random.key(0)
    state = jax.jit(jax.vmap(env.init))(jax.random.split(key, GAMES))
    for moves in openings.T:
        state = step(state, jnp.array(moves))
    return lambda: jax.block_until_ready(run(weights, key, state))


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """XLA has no setting for its threads, but they inherit this where the system allows it."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    if cores:
        os.sched_setaffinity(0, {min(cores)})
    try:
        with threadpoolctl.threadpool_limits(1):
            yield
    finally:
        if cores:
            os.sched_setaffinity(0, cores)


def workload(rule: str, evaluator: str, simulations: int) -> Workload:
    def setup(library: str) -> Iterator[Callable[[], object]]:
        torch.manual_seed(0)
        layers = (nn.Linear(84, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, ACTIONS + 1))
        network = nn.Sequential(nn.Flatten(), *layers) if evaluator == "MLP" else None
        openings = np.random.default_rng(0).integers(ACTIONS, size=(GAMES, OPENING_MOVES))
        with one_core():
            yield (ours if library == "canter" else theirs)(rule, network, simulations, openings)

    name = f"{rule}, {evaluator}, {simulations} simulations"
    return Workload(
        name,
        setup,
        units=GAMES * simulations,
        target=TARGETS[evaluator, simulations],
        quick=simulations < 100,
    )


ROWS = [workload(rule, *case) for rule in ("Gumbel", "PUCT") for case in TARGETS]
GROUPS = [Group("search", None, ROWS, peer="mctx", turns=5, threads=1)]
