"""Losses and estimators with recurrent networks, held to the same networks stepped as a collector does."""

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch.testing import assert_close

from canter.modules import GRUModule, LSTMModule
from canter.objectives.value import GAE
from tests.objectives.cases import LOSSES, batch_for, build, gradients, networks, perturb, terms


def stepped(memory, batch):
    """`batch` with the states, and on both sides the features, that `memory` gives one step at a time."""
    batch = batch.clone()
    batch["is_init"] = batch["next", "done"].roll(1, 1).index_fill(1, torch.tensor(0), True)
    batch["next", "is_init"] = torch.zeros_like(batch["is_init"])
    keys = memory.in_keys[1:-1]
    steps, state = [], {key: torch.zeros(len(batch), 1, 4) for key in keys}
    for step in batch.unbind(1):
        step = memory(step.clone().update(state))
        state = {key: step["next", key] for key in keys}
        step["next", "hidden"] = memory(step["next"].clone())["hidden"]
        steps.append(step)
    return torch.stack(steps, 1)


def as_observations(batch):
    batch = batch.clone()
    return batch.set("observation", batch["hidden"]).set(("next", "observation"), batch["next", "hidden"])


def with_and_without(name, memory):
    torch.manual_seed(0)
    recurrent = build(name, networks(name, trunk=memory))
    torch.manual_seed(0)
    return recurrent, build(name, networks(name))


def make_memory(kind=GRUModule):
    return kind(4, 4, in_key="observation", out_key="hidden")


@pytest.mark.parametrize("name", LOSSES)
def test_sequences_are_unrolled_from_the_start_of_each_episode(name):
    memory = make_memory(LSTMModule)
    loss, heads = with_and_without(name, memory)
    batch = stepped(memory, batch_for(name))
    states = [*memory.in_keys[1:-1], *memory.out_keys]
    found, expected = terms(loss, batch.exclude(*states).detach()), terms(heads, as_observations(batch))
    assert_close(found, expected)
    key = next(key for key in ("loss_qvalue", "loss_critic", "loss_value", "loss") if key in found)
    assert_close(gradients(found[key], memory.parameters()), gradients(expected[key], memory.parameters()))


def test_a_target_carries_its_own_state():
    memory = make_memory()
    loss, heads = with_and_without("DQNLoss", memory)
    target_memory = loss.target_value_network[0][0]
    perturb(target_memory)
    raw = batch_for("DQNLoss")
    batch = stepped(memory, raw).detach()
    features = as_observations(batch).set(
        ("next", "observation"), stepped(target_memory, raw)["next", "hidden"]
    )
    assert_close(terms(loss, batch), terms(heads, features))


def test_shuffled_steps_start_from_their_stored_states_and_ordered_ones_are_unrolled():
    memory = make_memory()
    loss, heads = with_and_without("DQNLoss", memory)
    ordered = stepped(memory, batch_for("DQNLoss")).reshape(-1)
    shuffled = ordered[torch.randperm(30)]
    expected = terms(heads, as_observations(ordered))
    found = terms(loss, ordered.detach())
    assert_close(terms(loss, shuffled.detach()), expected)
    assert_close(*(gradients(each["loss"], memory.parameters()) for each in (found, expected)))


@pytest.mark.parametrize("stored", ["zeros", "nothing"])
def test_without_stored_states_the_observations_show_which_rows_go_on(stored):
    memory, raw = make_memory(), batch_for("DQNLoss")
    loss = build("DQNLoss", networks("DQNLoss", trunk=memory), reduction="none")
    raw["next", "observation"][:, :-1] = raw["observation"][:, 1:]
    batch = stepped(memory, raw).detach()
    for key in ("recurrent_state", ("next", "recurrent_state")):
        batch[key].zero_() if stored == "zeros" else batch.pop(key)
    assert_close(loss(batch.reshape(-1))["loss"], loss(batch)["loss"].flatten())
    backwards = batch.reshape(-1)[torch.arange(29, -1, -1)]
    assert_close(loss(backwards)["loss"], loss(backwards.unsqueeze(-1))["loss"].flatten())


def test_n_step_rows_bootstrap_from_the_stored_state():
    memory = make_memory()
    loss, heads = with_and_without("DQNLoss", memory)
    batch = stepped(memory, batch_for("DQNLoss")).detach().set("steps_to_next_obs", torch.full((5, 6), 2))
    for key in ("observation", "recurrent_state", "hidden"):
        batch["next", key] = batch["next", key].roll(-1, 1)
    assert_close(terms(loss, batch), terms(heads, as_observations(batch)))


@pytest.mark.parametrize("shifted", [False, True])
def test_gae(shifted):
    memory, head = make_memory(), networks("A2CLoss")[1]
    batch = stepped(memory, batch_for("A2CLoss")).detach()
    expected = GAE(gamma=0.9, lmbda=0.8, value_network=head)(as_observations(batch))
    critic = TensorDictSequential(memory, type(head)(head.module, ["hidden"], ["state_value"]))
    found = GAE(gamma=0.9, lmbda=0.8, value_network=critic, shifted=shifted)(batch)
    assert_close(found["advantage"], expected["advantage"])
