from .actors import Actor, ActorValueOperator, ProbabilisticActor, ValueOperator
from .bins import ValueBins
from .categorical import MaskedCategorical, OneHotCategorical
from .convnet import ConvNet
from .exploration import EGreedyModule, RandomPolicy
from .gaussian import IndependentNormal, TanhNormal
from .mlp import MLP
from .multi_agent import MultiAgentMLP
from .noise import AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule
from .qvalue import QValueActor, QValueModule
from .recurrent import GRUModule, LSTMModule, set_recurrent_mode
from .tanh import TanhModule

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
    "ValueBins",
    "ValueOperator",
    "set_recurrent_mode",
]
