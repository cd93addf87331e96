import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter.algorithms import PPOSettings, SACSettings
from canter.core.errors import UsageError
from canter.core.options import read_options
from canter.runs.config import RunConfig

TEXTS = st.text(st.characters(), max_size=6) | st.sampled_from(
    ["inf", "nan", "null", "a\u2028b", "\udc80", "{a}", " 1"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


def read(settings=PPOSettings, **values):
    return read_options(settings, values, "ppo")


def reloaded(folder, text):
    (folder / "config.toml").write_text(text, "utf-8")
    return RunConfig.from_file(folder / "config.toml").settings.env_args


@pytest.mark.filterwarnings("error")
@given(st.dictionaries(TEXTS | st.sampled_from(["max-speed", "a=b"]), JSON | st.tuples(JSON), max_size=4))
def test_whatever_env_args_are_stored_come_back(tmp_path_factory, env_args):
    text = RunConfig("ppo", "Walk-v0", PPOSettings(env_args=env_args)).to_toml()
    assert repr(reloaded(tmp_path_factory.getbasetemp(), text)) == repr(env_args)


@given(JSON)
def test_json_is_read_as_json_reads_it(value):
    text = json.dumps(value)
    assert repr(read(env_args=[f"key={text}"])["env_args"]) == repr({"key": json.loads(text)})


@pytest.mark.parametrize("env_args", [{"a": [np.float32(1)]}, {"a": {"b": object()}}, {1: 2}])
def test_what_would_not_come_back_is_refused(env_args):
    with pytest.raises(UsageError, match="env_args"):
        RunConfig("ppo", "Walk-v0", PPOSettings(env_args=env_args)).to_toml()


def test_an_earlier_run_keeps_the_text_that_is_now_a_value(tmp_path):
    words = ["a=inf", "b=null", 'c={"x": true}', "d=true", "e=[1, None]", "max-speed=1", "f=x\u2028y"]
    text = 'format = 1\nalgorithm = "ppo"\nenv = "Walk-v0"\n'
    text += f"env_args = {json.dumps(words, ensure_ascii=False)}\n[versions]"
    expected = {"a": "inf", "b": "null", "c": '{"x": true}', "d": True, "e": [1, None], "max-speed": 1}
    assert reloaded(tmp_path, text) == expected | {"f": "x\u2028y"}


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("env_args", ["a=inf", "b=-inf", "c=nan"], {"a": math.inf, "b": -math.inf, "c": "nan"}),
        ("env_args", ["a={'b': true, 'c': [null, inf]}"], {"a": {"b": True, "c": [None, math.inf]}}),
        ("env_args", ['a={"b": 1}', 'a={"c": 2}', '{"d": 3}'], {"a": {"b": 1, "c": 2}, "d": 3}),
        ("env_args", [r"path=C:\data\new", "id=007"], {"path": r"C:\data\new", "id": "007"}),
        ("hidden", "[64, 32]", (64, 32)),
        ("hidden", "(64,)", (64,)),
        ("hidden", "[]", ()),
        ("hidden", "None", ()),
        ("activation", "ReLU", "relu"),
        ("recurrent", "on", True),
        ("frames", "1_000_000", 10**6),
        ("max_grad_norm", "inf", math.inf),
        ("max_grad_norm", "null", None),
    ],
)
def test_values_as_people_type_them(name, typed, meant):
    assert read(**{name: typed}) == {name: meant}


@pytest.mark.parametrize("word", ["config={lanes: 2}", "a=1,b=2", "a=1 b=2", "a={{}}"])
def test_text_that_was_probably_meant_otherwise_is_pointed_out(word):
    with pytest.warns(UserWarning, match="as the text"):
        read(env_args=[word])


@pytest.mark.parametrize(
    ("name", "typed", "message"),
    [
        ("hidden", "1,024", "without a comma"),
        ("frames", "9" * 400, "below"),
        ("lr", "inf", "below"),
        ("stop_at", "never", "a number, or none"),
        ("learning_rate", "1", r"Did you mean --lr\?"),
        ("n_timesteps", "1", r"Did you mean --frames\?"),
        ("batch_size", "1", r"Did you mean --minibatch-size\?"),
        ("ent_coef", "1", r"Did you mean --entropy-coeff\?"),
        ("output", "a", r"Did you mean --out\?"),
        ("verbose", "1", r"--verbose\. `canter list"),
    ],
)
def test_a_refusal_says_what_to_type(name, typed, message):
    with pytest.raises(UsageError, match=message):
        read(**{name: typed})


def test_a_hint_names_only_the_algorithms_own_settings():
    with pytest.raises(UsageError, match=r"Did you mean --alpha\?"):
        read(SACSettings, ent_coef=1)
