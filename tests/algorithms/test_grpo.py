"""Sampling and updates, held to single sequences without padding or a cache."""

import copy
import types

import pytest
import torch

from canter.algorithms.grpo import GRPO, GRPOSettings
from canter.core.errors import UsageError
from canter.training import Prompts
from canter.training.networks.language_model import LanguageModel
from tests.tiny_models import ARCHITECTURES, END, TEMPLATE, WORDS, save_model, unpadded_log_probs

PROMPTS = [(4,), (4, 5, 6, 7, 8, 5), (END, 6, END)]


@pytest.fixture(
    scope="module",
    params=[name if name == "gpt2" else pytest.param(name, marks=pytest.mark.slow) for name in ARCHITECTURES],
)
def folder(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), request.param, TEMPLATE, spread=0.2)


@pytest.fixture
def model(folder):
    return LanguageModel(folder, chat_template=True)


def test_padded_and_cached_log_probs_are_those_of_single_sequences(model):
    prompts = PROMPTS * 8
    tokens, mask, sampled = model.sample(prompts, 6, 1.5)
    trained = model.log_probs(prompts, tokens, 1.5)
    assert len(set(mask.sum(1).tolist())) > 2
    for row, prompt in enumerate(prompts):
        written = tokens[row].tolist()
        length = written.index(END) + 1 if END in written else 6
        assert mask[row].tolist() == [step < length for step in range(len(written))]
        expected = unpadded_log_probs(model.model, prompt, written[:length], 1.5)
        torch.testing.assert_close(sampled[row, :length], expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(trained[row, :length], expected, atol=1e-4, rtol=0)


def test_tokens_are_drawn_from_the_models_own_distribution(model):
    drawn = model.sample([PROMPTS[1]] * 20_000, 1, 2.0).tokens[:, 0]
    expected = torch.cat(
        [unpadded_log_probs(model.model, PROMPTS[1], [t], 2.0) for t in range(len(WORDS))]
    ).exp()
    torch.testing.assert_close(
        drawn.bincount(minlength=len(WORDS)) / len(drawn), expected, atol=0.015, rtol=0
    )


def test_the_likeliest_text_is_that_of_transformers(model):
    expected = []
    for prompt in PROMPTS:
        tokens = torch.tensor([prompt])
        whole = model.model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=5,
            repetition_penalty=1.0,
            do_sample=False,
        )
        expected.append(model.interface.tokenizer.decode(whole[0, len(prompt) :], skip_special_tokens=True))
    assert model.write(PROMPTS, 5, 0, rows=2) == expected


def test_the_chat_template_is_used_unless_turned_off(model, folder):
    messages = [{"role": "user", "content": "say a"}]
    assert model.interface.encode("say a", 1) == model.interface.encode(messages, 1) == (1, 4, 5, 2)
    plain = LanguageModel(folder, chat_template=False).interface
    assert plain.encode("say a", 1) == (4, 5)
    with pytest.raises(UsageError, match="need a chat template"):
        plain.encode(messages, 1)


def algorithm_and_batch(model, **settings):
    settings = GRPOSettings(device="cpu", backend="torch", temperature=1.5, max_grad_norm=None, **settings)
    source = types.SimpleNamespace(fingerprint="", training=[], held_out=[], encode=lambda *_: [])
    algorithm = GRPO(settings, Prompts(source, model, settings))
    with torch.no_grad():  # Away from the reference, where the KL term has a gradient.
        for weight in model.parameters():
            weight += 0.03 * torch.randn_like(weight)
    prompts = [prompt for prompt in PROMPTS for _ in range(3)]
    rewards = torch.tensor([[0, 1, 5], [2, 2, 2], [-1, 1, 0]], dtype=torch.float64)
    batch = types.SimpleNamespace(prompts=prompts, completions=model.sample(prompts, 6, 1.5), rewards=rewards)
    algorithm.experience.collect = lambda: algorithm.experience._pieces(**vars(batch))
    return algorithm, batch


@pytest.mark.parametrize("micro_batch", [2, 100])
def test_the_gradient_is_that_of_a_loop_over_single_sequences(model, micro_batch):
    start = copy.deepcopy(model.model)
    algorithm, batch = algorithm_and_batch(model, micro_batch=micro_batch, kl_coef=0.5)
    terms = []
    for row, (prompt, tokens, mask) in enumerate(zip(batch.prompts, *batch.completions[:2], strict=True)):
        group = batch.rewards[row // 3].float()
        advantage = (group[row % 3] - group.mean()) / (group.std(correction=0) or 1)
        new, old = (
            unpadded_log_probs(each, prompt, tokens[mask].tolist(), 1.5) for each in (model.model, start)
        )
        terms += [-advantage * new + 0.5 * ((old - new).exp() - (old - new) - 1)]
    expected = torch.autograd.grad(torch.cat(terms).mean(), list(model.parameters()))

    algorithm.learner._update._drop_gradients = lambda: None
    algorithm.advance()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("epochs", [1, 3])
def test_only_later_epochs_are_clipped(model, epochs):
    algorithm, _ = algorithm_and_batch(model, epochs=epochs, lr=0.01)
    assert (algorithm.advance()["clip_fraction"] > 0) == (epochs > 1)
    assert algorithm.updates == epochs


def test_a_model_that_samples_otherwise_than_it_trains_is_refused(model):
    algorithm, batch = algorithm_and_batch(model)
    batch.completions.log_probs.sub_(0.1)
    with pytest.raises(UsageError, match=r"differ by 0\.1 "):
        algorithm.advance()
