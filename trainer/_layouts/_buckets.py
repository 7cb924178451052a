"""Gradients packed side by side, in a layout that depends only on the parameters."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch

from .._metrics._values import Number
from .._team._carriers import Carrier, Transfer

_BUCKET_BYTES = 16 * 2**20


class Bucket:
    """One flat tensor: the gradients of the loss's total, its weight, and who has which kind of gradient.

    Since the weight is summed with the gradients, no rank needs to know the others' before its backward pass.
    """

    def __init__(self, parameters: list[torch.Tensor], carrier: Carrier, device: torch.device) -> None:
        self.parameters = parameters
        self._carrier = carrier
        self._is_real = not any(parameter.is_complex() for parameter in parameters)
        shapes = [_real(parameter.detach()).shape for parameter in parameters]
        bounds = [0, *accumulate(shape.numel() for shape in shapes)]
        length = bounds[-1] + 1 + 2 * len(parameters)
        self._flat = torch.zeros(length, dtype=_summed_type(parameters[0]), device=device)
        self._values, self._weight = self._flat[: bounds[-1]], self._flat[bounds[-1]]
        #: For each parameter, how many ranks have a dense gradient, and how many a sparse one.
        self._kinds = self._flat[bounds[-1] + 1 :].view(-1, 2)
        self._all_dense = torch.tensor([1, 0]).to(self._flat)
        self._least = torch.finfo(self._flat.dtype).tiny
        self._places = [
            self._flat[start:end].view(shape)
            for (start, end), shape in zip(pairwise(bounds), shapes, strict=True)
        ]

    def start(self, divisor: Number, weight: Number) -> Transfer:
        """Start summing. The gradients are those of this rank's total over `divisor`, and stay so."""
        self._kinds.copy_(self._all_dense)
        if gradients := self._plain_gradients():
            torch._foreach_copy_(self._places, gradients)
        else:
            self._pack_one_by_one()
        self._values.mul_(self._nearby(divisor))
        self._weight.fill_(self._nearby(weight))
        return self._carrier(self._flat)

    def unpack(self) -> None:
        """Give each parameter the gradient of the mean over all ranks, or None if no rank has used it."""
        # With no weight there is no gradient either, and the least number leaves it at zero.
        self._values.div_(self._weight.clamp_min(self._least))
        if gradients := self._plain_gradients():
            torch._foreach_copy_(gradients, self._places)
        else:
            self._unpack_one_by_one()

    def _plain_gradients(self) -> list[torch.Tensor]:
        """The gradients if all are dense, real and in no graph, so that one call can copy them; else none."""
        gradients = []
        for parameter in self.parameters if self._is_real else ():
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse or gradient.requires_grad:
                return []
            gradients.append(gradient)
        return gradients

    @torch.no_grad()
    def _pack_one_by_one(self) -> None:
        for number, (parameter, place) in enumerate(zip(self.parameters, self._places, strict=True)):
            gradient = parameter.grad
            if gradient is None:
                place.zero_()
                self._kinds[number].zero_()  # assigning a number would copy it from the host, and wait
            elif gradient.is_sparse:
                place.copy_(_real(gradient.to_dense()))
                self._kinds[number] = 1 - self._all_dense
            else:
                place.copy_(_real(gradient))

    @torch.no_grad()
    def _unpack_one_by_one(self) -> None:
        kinds = None
        for number, (parameter, place) in enumerate(zip(self.parameters, self._places, strict=True)):
            gradient = parameter.grad
            if gradient is not None and not (gradient.is_sparse or gradient.is_conj()):
                _real(gradient).copy_(place)
                continue
            kinds = kinds or self._kinds.tolist()  # only here does the host wait for a GPU
            dense, sparse = kinds[number]
            if dense or sparse:
                gradient = torch.empty_like(parameter)
                _real(gradient).copy_(place)
                parameter.grad = gradient if dense else gradient.to_sparse(1)

    def _nearby(self, number: Number) -> Number:
        if not isinstance(number, torch.Tensor):
            return number
        # Copying a tensor from the host to a GPU would wait for the GPU.
        return number.item() if number.device.type == "cpu" else number.to(self._flat)


def group_for_buckets(parameters: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Parameters that are alike, last first, which is about the order in which gradients arrive."""
    filling: dict[object, tuple[list[torch.Tensor], int]] = {}
    for parameter in reversed(parameters):
        kind = (_summed_type(parameter), parameter.device)
        group, nbytes = filling.pop(kind, ([], 0))
        group.append(parameter)
        nbytes += _real(parameter.detach()).numel() * kind[0].itemsize
        if nbytes >= _BUCKET_BYTES:
            yield group
        else:
            filling[kind] = group, nbytes
    yield from (group for group, _ in filling.values())


def _summed_type(parameter: torch.Tensor) -> torch.dtype:
    """Half precision is summed in float32: MPI has no such type, and a total could overflow it."""
    return torch.float64 if parameter.dtype in (torch.float64, torch.complex128) else torch.float32


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
