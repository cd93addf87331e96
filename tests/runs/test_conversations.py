"""Chats of every shape, and models of every kind of cache."""

import json

import pytest
import torch

import canter
from canter.training.networks.chats import chat_text
from canter.training.networks.decoding import CachedReader
from canter.training.networks.language_model import LanguageModel
from tests.algorithms.test_grpo import PROMPTS
from tests.runs.test_prompts import BRIEF, LINES, write
from tests.tiny_models import ARCHITECTURES, UNCACHED, save_model, unpadded_log_probs

ANY_ROLE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content or [] %}{{ part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
USERS_ONLY = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
ASKED = {"role": "user", "content": "say a"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
CHATS = [
    ([ASKED, {"role": "assistant", "content": "it is"}], "<user>say a<end><assistant>it is"),
    ([ASKED, {"role": "assistant", "content": ""}], "<user>say a<end><assistant>"),
    ([ASKED, CALL], "<user>say a<end><assistant>add()<end><assistant>"),
    ([CALL, {"role": "tool", "content": "5"}], "<assistant>add()<end><tool>5<end><assistant>"),
    ([{"role": "user", "content": [{"type": "text", "text": "b"}]}], "<user>b<end><assistant>"),
    ([{"role": "Speaker-1", "content": "c"}], "<Speaker-1>c<end><assistant>"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("chat"), template=ANY_ROLE)


@pytest.fixture
def tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_model_goes_on_from_an_open_turn_and_otherwise_begins_one(tokenizer):
    assert [chat_text(tokenizer, chat) for chat, _ in CHATS] == [text for _, text in CHATS]
    tokenizer.chat_template = "{% for m in messages %}{{ m['from'] }}: {{ m.value }}{% endfor %}"
    assert chat_text(tokenizer, [{"from": "human", "value": "d"}]) == "human: d"


def test_a_message_that_the_template_drops_is_never_passed_over(tokenizer):
    tokenizer.chat_template = USERS_ONLY
    for message in (
        {"role": "User", "content": "a"},
        {"from": "human", "value": "a"},
        {"role": "user", "text": "a"},
    ):
        with pytest.raises(canter.UsageError, match="leaves out the message"):
            chat_text(tokenizer, [ASKED, message])
    with pytest.warns(UserWarning, match="leaves out a message of the system"):
        chat_text(tokenizer, [{"role": "system", "content": "a"}, ASKED])


@pytest.mark.slow
def test_a_file_of_such_chats_trains(train, folder, tmp_path):
    file = write(tmp_path / "chats.jsonl", [{"prompt": chat, "answer": "a"} for chat, _ in CHATS])
    agent = train("grpo", file, **BRIEF | {"frames": 1}, model=folder)
    assert len(agent.generate([chat for chat, _ in CHATS])) == len(CHATS)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [*UNCACHED, *ARCHITECTURES])
def test_any_causal_model_samples_and_trains_as_on_single_sequences(train, tmp_path, architecture):
    start = save_model(tmp_path / "start", architecture, spread=0.2)
    model = LanguageModel(start, chat_template=False)
    assert (model._reader is CachedReader) == (architecture in ARCHITECTURES)
    tokens, mask, sampled = model.sample(PROMPTS * 3, 4, 1.5)
    trained = model.log_probs(PROMPTS * 3, tokens, 1.5)
    for row, prompt in enumerate(PROMPTS * 3):
        expected = unpadded_log_probs(model.model, prompt, tokens[row, mask[row]].tolist(), 1.5)
        for found in (sampled, trained):
            torch.testing.assert_close(found[row, mask[row]], expected, atol=1e-4, rtol=0)

    settings = BRIEF | {"frames": 32, "lr": 0.01, "reward": lambda prompt, completion: len(completion)}
    loaded = canter.load(train("grpo", write(tmp_path / "p.jsonl", LINES), **settings, model=start).run)
    assert not torch.equal(loaded.policy.log_probs(PROMPTS * 3, tokens, 1.5), trained)


@pytest.mark.slow
def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(canter.UsageError, match="not a decoder"):
        LanguageModel(save_model(tmp_path, "bert", spread=0.5), chat_template=False)


@pytest.mark.slow
def test_a_models_config_cannot_choose_kernels(tmp_path):
    config = tmp_path / "config.json"
    save_model(tmp_path, "llama")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "flex_attention"}))
    assert LanguageModel(str(tmp_path), chat_template=False).model.config._attn_implementation == "sdpa"
