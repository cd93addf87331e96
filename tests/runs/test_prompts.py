"""Whole GRPO runs on a tiny model."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import canter
from canter.cli import main
from canter.core.errors import UsageError
from canter.runs.folder import RunFolder
from canter.sources.prompts import open_source
from examples import last_word
from tests.tiny_models import TEMPLATE, first_word, save_model

BRIEF = {
    "reward": "tests.tiny_models:first_word",
    "frames": 64,
    "prompts_per_batch": 4,
    "group_size": 4,
    "max_new_tokens": 2,
    "threads": 1,
}
LINES = [
    {"prompt": " ".join(["say", *words]), "answer": "badc"["abcd".index(words[-1])]}
    for count in (1, 2, 3)
    for words in itertools.product("abcd", repeat=count)
]


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write(tmp_path_factory.mktemp("prompts") / "letters.jsonl", LINES)


@pytest.fixture
def brief(train, start, prompts):
    return lambda file=prompts, **settings: train("grpo", file, **BRIEF | {"model": start} | settings)


@pytest.fixture(scope="module")
def learned(tmp_path_factory, start, prompts):
    """A moved run, whose start model is gone."""
    folder = tmp_path_factory.mktemp("learned")
    settings = {"frames": 5120, "prompts_per_batch": 16, "group_size": 8, "micro_batch": 128, "lr": 2e-3}
    settings |= {"held_out": 0.25, "eval_every": 2560, "model": shutil.copytree(start, folder / "start")}
    canter.train("grpo", prompts, out=folder / "run", progress=False, **BRIEF | settings | {"kl_coef": 0.1})
    shutil.rmtree(folder / "start")
    return (folder / "run").rename(folder / "moved")


@pytest.mark.slow
def test_it_learns_to_answer_the_last_letter_with_its_partner_on_held_out_prompts(learned, capsys):
    assert RunFolder(learned).read_metrics()[0]["start_return"] < 0.5
    assert main(["eval", str(learned), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["episodes"] == 21
    assert result["return"] > 0.9


@pytest.mark.slow
def test_the_agent_writes_from_the_run_folder_alone(learned):
    agent = canter.load(learned)
    assert agent.generate("say a c", max_new_tokens=1) == "d"
    assert agent.generate(["say b", "say a a d"], max_new_tokens=1) == ["a", "c"]
    assert len(set(agent.generate(["say"] * 30, deterministic=False))) > 1
    with pytest.raises(UsageError, match="A prompt must be"):
        agent.generate("")
    with pytest.raises(UsageError, match=r"agent\.generate"):
        agent.act([0.0])


@pytest.mark.parametrize("name", ["model", "best-model"])
@pytest.mark.slow
def test_the_result_loads_with_transformers(learned, name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(learned / name)
    model = transformers.AutoModelForCausalLM.from_pretrained(learned / name, use_safetensors=True)
    assert tokenizer.decode(model(torch.tensor([tokenizer.encode("say a c")])).logits[0, -1].argmax()) == "d"
    assert {path.suffix for path in (learned / name).iterdir()} == {".json", ".safetensors"}
    assert safetensors.torch.load_file(learned / "policy.safetensors") == {}


@pytest.mark.slow
def test_evaluation_takes_other_prompts_and_another_reward(learned, tmp_path):
    other = write(tmp_path / "other.jsonl", LINES[:5])
    result = canter.evaluate(learned, env=other, best=True, reward=lambda prompt, completion: len(prompt))
    assert (result["episodes"], result["return"]) == (5, 5.4)
    assert canter.evaluate(learned, episodes=3)["episodes"] == 3


def test_no_held_out_prompt_is_trained_on_even_if_repeated_or_reordered(tmp_path):
    sides = []
    for lines in (LINES, LINES[::-1] * 2):
        source = open_source(write(tmp_path / "p.jsonl", lines), {"reward": first_word, "held_out": 0.1})
        sides.append([{line.prompt for line in side} for side in (source.training, source.held_out)])
    assert sides[0] == sides[1]
    assert [len(side) for side in sides[0]] == [75, 9]


def test_a_resumed_run_ends_as_an_unbroken_one(brief):
    settings = {"lr": 0.01, "lr_schedule": "linear", "epochs": 2, "held_out": 0.9}
    whole, broken = brief(**settings).run, brief(**settings, callback=lambda row: row["frames"] < 32).run
    assert weights(broken) != weights(whole)
    canter.resume(broken, progress=False)
    assert weights(broken) == weights(whole)
    first, second = (
        [row | {"seconds": 0} for row in RunFolder(run).read_metrics()] for run in (whole, broken)
    )
    assert first == second


@pytest.mark.slow
def test_resuming_notices_changed_prompts_and_a_changed_start_model(brief, start, tmp_path):
    model = shutil.copytree(start, tmp_path / "start")
    run = brief(write(tmp_path / "p.jsonl", LINES), model=model, frames=16).run
    write(tmp_path / "p.jsonl", LINES[:20])
    with pytest.warns(UserWarning, match=r"p\.jsonl has changed"):
        canter.resume(run, frames=32, progress=False)
    save_model(model, seed=1)
    with pytest.raises(UsageError, match="has changed since this run began"):
        canter.resume(run, frames=48, progress=False)


def test_a_reward_may_be_a_callable_that_is_passed_again(brief):
    agent = brief(reward=lambda prompt, completion: 3, frames=16)
    assert canter.evaluate(agent)["return"] == 3
    with pytest.raises(UsageError, match="no env for --env-args"):
        canter.evaluate(agent, env_args={"a": 1})
    for verb in (canter.resume, canter.evaluate):
        with pytest.raises(UsageError, match="Pass that again, as reward="):
            verb(agent.run)
    resumed = canter.resume(agent.run, frames=32, reward=lambda prompt, completion: 3, progress=False)
    assert (resumed.summary["frames"], resumed.summary["return"]) == (32, 3)


@pytest.mark.slow
def test_a_damaged_model_is_noticed_and_written_again(brief):
    run = brief(frames=16, kl_coef=0).run
    whole = weights(run)
    (run / "model" / "model.safetensors").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(UsageError, match=r"model is damaged.*canter resume"):
        canter.load(run)
    canter.resume(run, progress=False)
    assert weights(run) == whole


@pytest.mark.slow
def test_a_failed_save_leaves_the_model_whole(brief, monkeypatch):
    agent = brief(frames=16)

    def fail(folder):
        (folder / "model.safetensors").write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(agent.policy.interface.tokenizer, "save_pretrained", fail)
    with pytest.raises(OSError, match="No space"):
        RunFolder(agent.run).save_policy(agent.policy, 32)
    assert canter.load(agent.run).generate("say a") == agent.generate("say a")
    assert not list(agent.run.glob("*.partial"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": None}, "needs --model"),
        ({"reward": None}, "needs --reward"),
        ({"model": "/no/such/folder"}, "cannot be loaded"),
        ({"backend": "fused"}, "--backend"),
        ({"init_from": "runs/a"}, "--model RUN/model"),
        ({"env_args": {"a": 1}}, "--env-args"),
        ({"clip": 0.1}, "--epochs"),
        ({"held_out": 0, "stop_at": 1}, "--held-out"),
        ({"max_new_tokens": 21}, r"In line \d+ .* exceed the model's 24"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(brief, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        brief(**settings)
    assert not list(tmp_path.iterdir())


def test_pickled_weights_and_a_models_own_code_are_refused(brief, start, tmp_path):
    pickled, coded = (shutil.copytree(start, tmp_path / name) for name in ("pickled", "coded"))
    torch.save(safetensors.torch.load_file(coded / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    config = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (coded / "config.json").write_text(json.dumps(config))
    (coded / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for folder in (pickled, coded):
        with pytest.raises(UsageError, match="cannot be loaded"):
            brief(model=folder)
    assert not (tmp_path / "ran").exists()


def test_a_folder_named_model_is_not_written_over(brief, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(UsageError, match="already holds model"):
        brief(out=tmp_path)


@pytest.mark.slow
def test_the_example_trains_from_the_command_line(tmp_path, monkeypatch):
    model = save_model(tmp_path / "chat", "llama", TEMPLATE)
    monkeypatch.chdir(tmp_path)
    flags = "--reward examples.last_word:reward --frames 1 --max-new-tokens 2 --threads 1".split()
    assert (
        main(["train", "grpo", write(tmp_path / "words.jsonl", last_word.lines(9)), "--model", model, *flags])
        == 0
    )
    assert canter.load(Path("runs/grpo-words-1")).policy.interface.chats
    answers = ['It is "Fish".', "dog", "dog fish", "fishing"]
    assert [last_word.reward("", answer, ["dog", "fish"]) for answer in answers] == [1, 0, 0, 0]
