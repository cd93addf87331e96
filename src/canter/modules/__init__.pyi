from .actors import Actor, ActorValueOperator, ProbabilisticActor, ValueOperator
from .bins import ValueBins
from .categorical import MaskedCategorical, OneHotCategorical
from .convnet import ConvNet
from .delta import TanhDelta
from .dueling import DuelingCnnDQNet
from .exploration import EGreedyModule, RandomPolicy
from .gaussian import IndependentNormal, TanhNormal
from .mlp import MLP
from .multi_agent import MultiAgentMLP
from .noise import AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule
from .qvalue import QValueActor, QValueModule
from .recurrent import GRUModule, LSTMModule, set_recurrent_mode
from .renorm import BatchRenorm1d
from .tanh import TanhModule

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "BatchRenorm1d",
    "ConvNet",
    "DuelingCnnDQNet",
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
    "TanhDelta",
    "TanhModule",
    "TanhNormal",
    "ValueBins",
    "ValueOperator",
    "set_recurrent_mode",
]
