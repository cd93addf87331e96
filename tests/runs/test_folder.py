import os
import types
from pathlib import Path

import pytest
import torch

from canter.core.errors import UsageError
from canter.runs.folder import RunFolder


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data.replace(b"0.25", b"0.35")],
    ids=["weight", "description"],
)
def test_one_changed_bit_of_a_policy_is_noticed(tmp_path, damage):
    policy, folder = torch.nn.BatchNorm1d(3), RunFolder(tmp_path)
    policy.interface = types.SimpleNamespace(to_json=lambda: {"low": [0.25, float("-inf")]})
    folder.save_policy(policy, 8)
    interface, weights, _ = folder.read_policy(best=False)
    assert interface == policy.interface.to_json()
    torch.testing.assert_close(weights, dict(policy.state_dict()))

    file = folder.policy_file(best=False)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UsageError, match=r"does not match its checksum.*canter resume"):
        folder.read_policy(best=False)


class Pretrained(torch.nn.Module):
    interface = types.SimpleNamespace(to_json=dict)

    def __init__(self, weights):
        super().__init__()
        self.weights = weights

    def save_pretrained(self, folder):
        folder.mkdir()
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_text(self.weights)


@pytest.mark.parametrize("fatal", ["best.safetensors", "model.safetensors"])
def test_a_run_that_dies_between_a_models_two_files_keeps_a_model_and_its_return(
    tmp_path, monkeypatch, fatal
):
    folder, replace = RunFolder(tmp_path), os.replace

    def dying(source, target):
        if Path(target).name == fatal:
            raise KeyboardInterrupt
        replace(source, target)

    def kept():
        weights = Path(folder.read_policy(best=True)[0]["folder"], "model.safetensors")
        return weights.read_text(), folder.best_return()

    folder.save_policy(Pretrained("first"), 1, 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", dying)
        for weights in ("second", "third"):
            with pytest.raises(KeyboardInterrupt):
                folder.save_policy(Pretrained(weights), 2, 2.0)
            assert kept() == ("first", 1.0)
    folder.save_policy(Pretrained("last"), 3, 3.0)
    assert kept() == ("last", 3.0)
