import codecs

import pytest
from gymnasium import registry

from canter.algorithms import _BUILT_IN
from canter.core.errors import UsageError
from canter.runs.config import RunConfig, presets, read_config_file
from canter.runs.planning import plan_run
from canter.sources.envs.naming import env_source

TEXT = 'frames = 1e6\nnum-envs = 8\nhidden = [32, 16]\nlr_schedule = "constant"\n\n[env-args]\ng = 9.5\n'


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        f"# Grüße\n{TEXT}".encode("cp1252"),
    ],
)
def test_config_files_as_people_save_them(tmp_path, data):
    (tmp_path / "a.toml").write_bytes(data)
    expected = {
        "frames": 10**6,
        "num_envs": 8,
        "hidden": (32, 16),
        "lr_schedule": "constant",
        "env_args": {"g": 9.5},
    }
    assert read_config_file(tmp_path / "a.toml", "ppo") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 0.9", "Did you mean --gamma"),
        ("frames = 1.5", "--frames must be a whole number"),
        ("lr = true", "--lr must be a number"),
        ("num-envs = 1\nnum_envs = 2", "given twice"),
        ("backend = torch", "line 1"),
        ('algorithm = "a2c"', "is for a2c"),
        ("format = 2", "Upgrade canter"),
    ],
)
def test_a_wrong_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_config_file(tmp_path / "a.toml", "ppo")


def test_an_empty_config_file_is_pointed_out(tmp_path):
    (tmp_path / "a.toml").touch()
    with pytest.warns(UserWarning, match="holds no settings"):
        assert read_config_file(tmp_path / "a.toml", "ppo") == {}


def test_a_flag_beats_the_file_which_beats_the_preset_which_beats_the_default(train, tmp_path):
    (tmp_path / "a.toml").write_text("frames = 64\nlr = 0.5\nnum_envs = 2\nrollout_steps = 32")
    options = {"config": tmp_path / "a.toml", "lr": 1e-4, "eval_episodes": 1}
    settings = train("ppo", "Pendulum-v1", **options).config.settings
    assert (settings.lr, settings.frames, settings.gamma) == (
        1e-4,
        64,
        presets("ppo")["Pendulum-v1"]["gamma"],
    )
    assert (
        train("ppo", "Pendulum-v1", **options, preset=False).config.settings.gamma == 0.99 != settings.gamma
    )


def test_env_arguments_go_over_the_files_key_by_key(train, tmp_path):
    (tmp_path / "a.toml").write_text("frames = 1\nnum_envs = 1\nenv-args = { g = 5, max_episode_steps = 9 }")
    agent = train("a2c", "Pendulum-v1", config=tmp_path / "a.toml", env_args=["g=7"], eval_episodes=1)
    assert agent.config.settings.env_args == {"g": 7, "max_episode_steps": 9}


@pytest.mark.parametrize("value", ["8x8", "5", 5, 1e-3, None, True, (1, 2), ["SF", "FG"], "a=b", "true"])
def test_env_arguments_survive_the_config_file(tmp_path, value):
    config = plan_run("ppo", env_source("CartPole-v1", {}), {"env_args": {"key": value}})[0]
    (tmp_path / "config.toml").write_text(config.to_toml())
    assert RunConfig.from_file(tmp_path / "config.toml") == config


@pytest.mark.parametrize(
    "algorithm", [name for name in _BUILT_IN if name not in ("alphazero", "mappo", "grpo")]
)
def test_presets_name_real_envs_and_settings(algorithm):
    assert set(presets(algorithm)) <= set(registry)
