import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.trainer import Branches, Model, Slice
from support import rank_subgrids


def test_the_reference_values_and_their_gradients():
    rank_subgrids.reference_values()


@pytest.mark.parametrize(("axis", "dim"), [(0, 1), (1, 2), (2, 3), (-1, 3), (-3, 1)])
@pytest.mark.parametrize("points", [[0, 1, 4], [1, 3], [1, 1, 2, 4], np.array([0, 2, 3])], ids=str)
def test_pieces_are_views_with_correct_gradients(axis, dim, points):
    batch = torch.randn(2, 4, 4, 4, dtype=torch.float64, requires_grad=True)
    pieces = Slice(axis, points)(batch)
    assert type(pieces) is tuple
    for piece, start, end in zip(pieces, points[:-1], points[1:], strict=True):
        assert torch.equal(piece, batch.index_select(dim, torch.arange(start, end)))
        assert piece.untyped_storage().data_ptr() == batch.untyped_storage().data_ptr()
    assert torch.autograd.gradcheck(lambda x: torch.cat(Slice(axis, points)(x), dim), batch, fast_mode=True)


def test_the_backward_pass_fills_one_tensor_of_the_whole_size():
    batch, whole = torch.ones(3, 20, requires_grad=True), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if result.shape == batch.shape:
                whole.append(function)
            return result

    loss = sum(piece.sum() for piece in Slice(0, range(2, 19, 2))(batch))
    with Watch():
        [gradient] = torch.autograd.grad(loss, batch)
    assert len(whole) == 1
    assert gradient.tolist() == [[0] * 2 + [1] * 16 + [0] * 2] * 3


def test_a_model_with_branches_is_one_graph():
    module, rows = rank_subgrids.two_branches(), torch.randn(5, 7)
    assert torch.equal(torch.compile(module, backend="eager", fullgraph=True)(rows), module(rows))
    exported = torch.export.export(module, (rows,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert torch.equal(exported.module()(rows[:3]), module(rows[:3]))


@pytest.mark.parametrize(
    ("axis", "points", "kind", "message"),
    [
        (2, [0, 1], ValueError, r"shape \(3, 4\) have no axis 2"),
        (-3, [0, 1], ValueError, "no axis -3"),
        (0, [1], ValueError, "at least two points"),
        (0, [0, 2, 1], ValueError, "not sorted"),
        (0, [-1, 2], ValueError, "Count them from 0"),
        (0, [0, 4], ValueError, "point 4 is past the end of axis 0"),
        (0, [0, 1.5], TypeError, "whole numbers"),
        (0, 3, TypeError, "whole numbers"),
    ],
)
def test_bad_slices_are_named(axis, points, kind, message):
    with pytest.raises(kind, match=message):
        Slice(axis, points)(torch.zeros(9, 3, 4))


def test_each_branch_gets_its_piece():
    branches = Branches(nn.ReLU(), same := nn.Flatten(), same)
    results = branches([torch.tensor([-1, 2]), torch.ones(1, 2, 2), torch.zeros(1, 1, 1)])
    assert [each.tolist() for each in results] == [[0, 2], [[1] * 4], [[0]]]
    assert list(branches)[1:] == [same, branches[-1]]


@pytest.mark.parametrize(
    ("pieces", "kind", "message"),
    [
        (torch.zeros(2, 3), TypeError, "not in pieces"),
        ([torch.zeros(2, 3)], ValueError, "1 pieces for 2 branches"),
        ([torch.zeros(2, 3), "text"], TypeError, "Piece 1 is a str"),
        ([torch.zeros(2, 3)] * 2, ValueError, r"Branch 1 returned a tensor of shape \(6,\) for 2 samples"),
    ],
)
def test_one_rank_refuses_what_sub_grids_could_not_send(pieces, kind, message):
    with pytest.raises(kind, match=message):
        Branches(nn.Identity(), nn.Flatten(0), subgrids=True)(pieces)


def test_branches_must_be_modules():
    with pytest.raises(TypeError, match=r"Branches\(\*modules\)"):
        Branches([nn.Identity()])
    with pytest.raises(ValueError, match="no module"):
        Branches()


def test_sub_grids_cannot_be_sharded_too():
    model = Model(rank_subgrids.two_branches(), rank_subgrids.error, distribution="sharded")
    with pytest.raises(ValueError, match="Leave out one of the two"):
        rank_subgrids.make_trainer().evaluate(model)
