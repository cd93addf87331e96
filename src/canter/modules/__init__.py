"""Networks, distributions, actors, exploration and recurrent modules."""

from canter.modules.actors import Actor, ActorValueOperator, ProbabilisticActor, ValueOperator
from canter.modules.categorical import MaskedCategorical, OneHotCategorical
from canter.modules.convnet import ConvNet
from canter.modules.gaussian import IndependentNormal, TanhNormal
from canter.modules.mlp import MLP
from canter.modules.qvalue import QValueActor, QValueModule
from canter.modules.tanh import TanhModule

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "ConvNet",
    "IndependentNormal",
    "MaskedCategorical",
    "OneHotCategorical",
    "ProbabilisticActor",
    "QValueActor",
    "QValueModule",
    "TanhModule",
    "TanhNormal",
    "ValueOperator",
]
