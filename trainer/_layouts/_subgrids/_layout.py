"""Each branch on its own ranks, and the rest of the model on all."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from ..._metrics._values import Term
from ..._team._team import Team
from .._gradients import CoupledSums, Parameters, Sums
from .._layout import Layout
from .._parts import Parts
from .._replicas import Buffers, Tensors, copy_optimizer_state
from ._exchange import Chain, from_rank
from ._spread import Spread, check_disjoint, own_subgrid, spread_branches

T = TypeVar("T")


class _Home(NamedTuple):
    """Where a branch is."""

    branch: torch.nn.Module
    #: What the names of its weights start with.
    prefix: str
    #: Its first rank, whose values count.
    root: int
    #: Its ranks, if this is one of them.
    team: Team | None


class SubGrids(Layout):
    """On the ranks that do not hold it, a branch's parameter is the same object with no values in it."""

    coupled = True

    def __init__(self, parts: Parts, team: Team) -> None:
        super().__init__(parts, team)
        self._branches = dict(spread_branches(parts.module))
        self._spreads: list[Spread] = []
        self._homes: list[_Home] = []
        self._home_of: dict[torch.Tensor, _Home] = {}
        self._shapes: dict[torch.Tensor, torch.Size] = {}
        self._teams = {team.ranks: team}
        self._chain = Chain(team)
        if any(each._spread is None for each in self._branches.values()):
            self._spread_out()
        for path, branches in self._branches.items():
            spread = branches._spread
            assert isinstance(spread, Spread)
            spread.team = team
            self._spreads.append(spread)
            ranks = own_subgrid(team.ranks, len(branches))
            own = self._teams.setdefault(ranks, Team(ranks))
            for number, branch in enumerate(branches):
                prefix, root = f"{path}.{number}.".lstrip("."), spread.blocks[number].start
                self._homes.append(home := _Home(branch, prefix, root, own if spread.holds(number) else None))
                self._home_of |= dict.fromkeys(branch.parameters(), home)
                self._shapes |= zip(branch.parameters(), spread.shapes[number], strict=True)
        self._let_go()

    def _spread_out(self) -> None:
        """Start from rank 0's values, as one process would, while it still has them all."""
        team, parts = self.team, self.parts
        check_disjoint(parts.module)
        counts = {f"the number of branches in {path!r}": len(each) for path, each in self._branches.items()}
        fresh = {path: each for path, each in self._branches.items() if each._spread is None}
        if len(fresh) == len(self._branches):
            self.compare(training=False, more=counts)
            if parts.optimizer is not None:
                copy_optimizer_state(team, parts.optimizer)
        for path, branches in fresh.items():
            if branches._spread is None:  # it may have two names
                for parameter in branches.parameters():
                    team.copy_from_leader(parameter, "copying rank 0's parameters")
                Buffers(branches).take_leaders(team)
                branches._spread = Spread(path, branches, team)

    def _let_go(self) -> None:
        optimizer = self.parts.optimizer
        for parameter, home in self._home_of.items():
            if home.team is None:
                parameter.grad, parameter.data = None, parameter.data.new_empty(0)
                if optimizer is not None:
                    optimizer.state.pop(parameter, None)

    def place(self, device: torch.device) -> None:
        # Some modules look at their weights when they are moved, so those that have none are left out.
        with ExitStack() as stack:
            for branches, spread in zip(self._branches.values(), self._spreads, strict=True):
                stack.callback(branches._modules.update, dict(branches._modules))
                branches._modules |= {str(n): None for n in range(len(branches)) if not spread.holds(n)}
            super().place(device)

    def equalise(self, *, training: bool) -> None:
        self.compare(training=training)
        for team in self._teams.values():
            if team.several:
                for parameter in self._on(team, self.parts.parameters(training=training).values()):
                    team.copy_from_leader(parameter, "copying the first rank's parameters")
                if training and self.parts.optimized:
                    self._equalise_optimizer(team)

    def _equalise_optimizer(self, team: Team) -> None:
        assert self.parts.optimizer is not None
        state, doing = self.parts.optimizer.state_dict(), "copying the first rank's optimizer"
        keys = {key for key, each in self.keyed(state).items() if self.replicas(each) is team}
        firsts = from_rank(team, 0, {key: x for key, x in state["state"].items() if key in keys}, doing)
        if not team.leads:
            others = {key: x for key, x in state["state"].items() if key not in keys}
            super().load_optimizer_state(state | {"state": others | firsts})

    def run(self, passes: Callable[[], T], *, borrowed: bool = False) -> T:
        self._chain = Chain(self.team)
        with ExitStack() as stack:
            for spread in self._spreads:
                stack.enter_context(spread.within_step(self._chain, borrowed=borrowed))
            returned = passes()
        self.team.meet("returning from step", None)  # finds a rank that has left out a call of the branches
        return returned

    def tied(self, loss: Term) -> Term:
        chain, self._chain = self._chain, Chain(self.team)
        # A loss that has a gradient on no rank stays so, and is refused.
        has_gradient = self.team.anyone(loss.values.requires_grad, "starting the backward pass")
        return loss._replace(values=chain.tie(loss.values)) if has_gradient else loss

    @contextmanager
    def whole_module(self) -> Iterator[torch.nn.Module]:
        module = self.parts.module
        given: dict[int, Any] = {id(each): each for each in (*module.parameters(), *module.buffers())}
        device = next((x.device for x in module.parameters() if self.replicas(x) is not None), "cpu")
        for home in self._homes:
            tensors = [*home.branch.parameters(), *home.branch.buffers()]
            for here, whole in zip(tensors, self._from_home(home, tensors), strict=True):
                given[id(here)] = whole.detach().to(device)
                if isinstance(here, torch.nn.Parameter):
                    given[id(here)] = torch.nn.Parameter(given[id(here)], here.requires_grad)
        for _, branches in spread_branches(copied := copy.deepcopy(module, given)):
            branches._spread = None
        yield copied

    def new_buffers(self) -> Buffers:
        return Buffers(self.parts.module, self._buffers_of_branches)

    def _buffers_of_branches(self) -> Tensors:
        return {
            home.prefix + name: buffer.detach()
            for home in self._homes
            if home.root != 0
            for name, buffer in self._from_home(home, dict(home.branch.named_buffers())).items()
        }

    def new_sums(self, parameters: Parameters) -> Sums:
        def listed(team: Team) -> list[torch.Tensor]:
            return self._on(team, parameters())

        return CoupledSums({team: partial(listed, team) for team in self._teams.values()})

    def distribution(self, parameter: torch.Tensor) -> str:
        return "sub-grid" if parameter in self._home_of else "replicated"

    def shape(self, parameter: torch.Tensor) -> torch.Size:
        return self._shapes.get(parameter, parameter.shape)

    def whole(self, parameter: torch.Tensor) -> torch.Tensor:
        home = self._home_of.get(parameter)
        if home is None:
            return parameter.detach()
        firsts = self._from_home(home, parameter.detach())
        return firsts if home.team is None else parameter.detach()

    def assign(self, parameter: torch.Tensor, whole: torch.Tensor) -> None:
        if self.replicas(parameter) is not None:
            super().assign(parameter, whole)

    def replicas(self, parameter: torch.Tensor) -> Team | None:
        home = self._home_of.get(parameter)
        return self.team if home is None else home.team

    def gradient_norm(self, parameters: Iterable[torch.Tensor], order: float) -> torch.Tensor:
        own = [each for each in self._counted_here(parameters) if each.grad is not None]
        norms = self._from_all(super().gradient_norm(own, order) if own else None)
        return torch.nn.utils.get_total_norm(norms, order)

    def squared_norm(self, parameters: Iterable[torch.Tensor]) -> torch.Tensor:
        own = self._counted_here(parameters)
        return sum(self._from_all(super().squared_norm(own) if own else None), torch.zeros(()))

    def outline(self) -> dict[str, Any]:
        state = self.parts.module.state_dict()
        for name, parameter in self._absent().items():
            state[name] = parameter.new_zeros(()).expand(self.shape(parameter))
        return state

    def module_state(self) -> dict[str, Any]:
        state = self.parts.module.state_dict()
        for home in self._homes:
            own = {name: value for name, value in state.items() if name.startswith(home.prefix)}
            state.update(self._from_home(home, own))
        return state

    def load_module_state(self, state: Mapping[str, Any]) -> None:
        absent = self._absent()
        super().load_module_state({name: value for name, value in state.items() if name not in absent})

    def optimizer_state(self) -> dict[str, Any] | None:
        state = super().optimizer_state()
        if state is None:
            return None
        homes = {key: self._home_of.get(each) for key, each in self.keyed(state).items()}
        found = {key: x for key, x in state["state"].items() if homes.get(key) is None}
        for home in self._homes:
            found |= self._from_home(
                home, {key: x for key, x in state["state"].items() if homes.get(key) is home}
            )
        # In one order on all ranks, since each writes a share of the checkpoint.
        return state | {"state": {key: found[key] for key in homes | found if key in found}}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        absent = {key for key, each in self.keyed(state).items() if self.replicas(each) is None}
        held = {key: value for key, value in state["state"].items() if key not in absent}
        super().load_optimizer_state(state | {"state": held})

    def _from_home(self, home: _Home, value: T) -> T:
        return from_rank(self.team, home.root, value, f"collecting the branch {home.prefix[:-1]!r}")

    def _from_all(self, number: torch.Tensor | None) -> list[torch.Tensor]:
        told = self.team.meet("taking a norm", None if number is None else (number.item(), number.dtype))
        return [torch.tensor(value, dtype=dtype) for value, dtype in filter(None, told)]

    def _on(self, team: Team, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [each for each in parameters if self.replicas(each) is team]

    def _counted_here(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Those of which this rank has the first copy."""
        return [each for each in parameters if (team := self.replicas(each)) is not None and team.leads]

    def _absent(self) -> Tensors:
        named = self.parts.module.named_parameters(remove_duplicate=False)
        return {name: each for name, each in named if self.replicas(each) is None}
