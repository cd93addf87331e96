import types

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
    interface, weights = folder.read_policy(best=False)
    assert interface == policy.interface.to_json()
    torch.testing.assert_close(weights, dict(policy.state_dict()))

    file = folder.policy_file(best=False)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UsageError, match=r"does not match its checksum.*canter resume"):
        folder.read_policy(best=False)
