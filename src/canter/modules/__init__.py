"""Networks, distributions, actors, exploration and recurrent modules."""

from canter.core.policy import RandomPolicy
from canter.modules.actors import Actor, ActorValueOperator, ProbabilisticActor, ValueOperator
from canter.modules.categorical import MaskedCategorical, OneHotCategorical
from canter.modules.convnet import ConvNet
from canter.modules.exploration import EGreedyModule
from canter.modules.gaussian import IndependentNormal, TanhNormal
from canter.modules.mlp import MLP
from canter.modules.multi_agent import MultiAgentMLP
from canter.modules.noise import AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule
from canter.modules.qvalue import QValueActor, QValueModule
from canter.modules.recurrent import GRUModule, LSTMModule, set_recurrent_mode
from canter.modules.tanh import TanhModule

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "ConvNet",
    "EGreedyModule",
    "GRUModule",
    "IndependentNormal",
    "LSTMModule",
    "MaskedCategorical",
    "MultiAgentMLP",
    "OneHotCategorical",
    "OrnsteinUhlenbeckProcessModule",
    "ProbabilisticActor",
    "QValueActor",
    "QValueModule",
    "RandomPolicy",
    "TanhModule",
    "TanhNormal",
    "ValueOperator",
    "set_recurrent_mode",
]
