"""What the ranks compare before they train."""

import torch

from headrace.trainer import Model
from headrace.trainer._layouts._replicas import describe_model


def facts(**settings):
    net = torch.nn.Linear(2, 1)
    model = Model(net, print, optimizer=torch.optim.Adam(net.parameters(), **settings))
    return describe_model(model, training=True)


def test_ranks_with_other_betas_differ():
    usual, other = facts(), facts(betas=(0.5, 0.999))
    assert [name for name in usual if usual[name] != other[name]] == ["betas of optimizer group 0"]
