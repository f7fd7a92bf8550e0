"""The table of embedding optimisers.

The config repeats these names in `TrainConfig.embedding_optimizer`, so that loading a config does not import
torch. A test holds the two lists equal.
"""

from ctrflow.kernels.optim import adagrad, adam, momentum, nesterov, rowwise_adagrad, sgd
from ctrflow.kernels.optim.base import Rule

RULES: dict[str, Rule] = {
    "sgd": sgd.SGD(),
    "momentum": momentum.Momentum(),
    "nesterov": nesterov.Nesterov(),
    "adagrad": adagrad.Adagrad(),
    "rowwise_adagrad": rowwise_adagrad.RowwiseAdagrad(),
    "adam": adam.Adam(),
}
