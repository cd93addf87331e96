"""What the tests of the collectors share."""

import io

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from canter.modules import MLP, ProbabilisticActor, TanhNormal

IDS = ("collector", "traj_ids")


class Sum(nn.Module):
    """Acts its parameter plus its buffer."""

    def __init__(self, parameter=1.0, buffer=0.0):
        super().__init__()
        self.parameter = nn.Parameter(torch.tensor(float(parameter)))
        self.register_buffer("buffer", torch.tensor(float(buffer)))

    def forward(self, observation):
        return observation * 0 + self.parameter + self.buffer

    def become(self, parameter, buffer):
        self.load_state_dict(Sum(parameter, buffer).state_dict())


def gaussian_actor():
    """For Pendulum."""
    network = nn.Sequential(MLP(3, 2, num_cells=[8]), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)


def take(collector):
    return next(iter(collector))


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
