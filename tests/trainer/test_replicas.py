"""What the ranks compare before they train."""

import torch

from headrace.trainer import Model
from headrace.trainer._model._model import model_core


def facts(**settings):
    net = torch.nn.Linear(2, 1)
    model = Model(net, print, optimizer=torch.optim.Adam(net.parameters(), **settings))
    return model_core(model).parts.describe(torch.Tensor.size, training=True)


def test_ranks_with_other_betas_differ():
    usual, other = facts(), facts(betas=(0.5, 0.999))
    assert [name for name in usual if usual[name] != other[name]] == ["betas of optimizer group 0"]
