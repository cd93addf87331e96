"""CUDA graphs: on a GPU where there is one, and everywhere on a stand-in that freezes what a graph freezes."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from canter.capturing.recording.tape import flat
from canter.capturing.running import graphs, plan
from tests.capturing.twins import recordings, run_twins


class FrozenCalls(TorchDispatchMode):
    """Keeps each call with its very tensors and numbers. While it is captured, a call changes nothing lasting."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operation.tags
        name = operation.__name__
        if name.startswith(("set_", "empty")) or operation.is_view:
            return operation(*args, **kwargs)
        is_in_place = name.split(".")[0].endswith("_")
        with torch.random.fork_rng([]):
            results = (None if "foreach" in name else args[0]) if is_in_place else operation(*args, **kwargs)
        self.calls.append((operation, args, kwargs, None if is_in_place else results))
        return results

    def replay(self):
        for operation, args, kwargs, places in self.calls:
            results = operation(*args, **kwargs)
            for place, result in zip(flat(places), flat(results), strict=False):
                if place is not None:
                    place.copy_(result)


@pytest.fixture(params=["stand-in", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda" if torch.cuda.is_available() else pytest.skip("needs a GPU")

    def on_device(buffers):  # Single numbers from outside count as the host's, as rates and counts are.
        return {number for number, buffer in enumerate(buffers) if buffer.size > 8 or not buffer.is_outside}

    monkeypatch.setattr(torch.cuda, "CUDAGraph", FrozenCalls)
    monkeypatch.setattr(graphs, "_capturing", lambda graph, device: graph)
    for module in graphs, plan:
        monkeypatch.setattr(module, "on_device", on_device)
    return "cpu"


def trainer(device, kind):
    def make(wrap):
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)
        optimizer = kind(net.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def update(batch, scale):
            policy = torch.distributions.Normal(
                net(batch["x"].mul_(2)), batch["deviation"], validate_args=True
            )
            batch["error"] = policy.rsample().square() * scale
            optimizer.zero_grad()
            batch["error"].mean().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            scheduler.step()

        def call(i):
            batch = {"x": torch.randn(6, 4).to(device), "deviation": torch.rand(6, 3).to(device)}
            update(batch, 1 / (i + 1))
            return (
                batch,
                net.state_dict(),
                [weight.grad for weight in net.parameters()],
                optimizer.state_dict(),
            )

        return update, call

    return make


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_an_update_is_one_graph_whose_rates_and_floats_may_change(device, kind):
    captured = run_twins(trainer(device, kind), 12)
    assert "CUDA graph" in captured.explain()
    assert recordings(captured) <= 5
    with pytest.raises(ValueError, match="check of the values failed"):
        captured({"x": torch.ones(6, 4, device=device), "deviation": -torch.ones(6, 3, device=device)}, 1.0)


def test_work_on_the_host_is_not_frozen_into_a_graph(device):
    run_twins(trainer(device, torch.optim.NAdam), warns="work on the host")
