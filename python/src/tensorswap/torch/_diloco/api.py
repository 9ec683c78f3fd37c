"""`DiLoCo`, which docs/guides/train-across-sites.md describes."""

from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

from ..._errors import TensorSwapError
from .._group import Group
from .._group_rounds import Result, Wire
from .._group_state import Holder, Stateful, leaves_of
from . import checkpoint, hooks, membership
from .first_step import NEVER_STEPPED, FirstStep
from .replica import Replica
from .run import Run, plain_mode
from .settings import checked
from .views import Views


class DiLoCo:
    """Trains one model on several sites, which average their changes once in `every` optimizer steps.

    Inside the `with` block, the training loop needs no other call. Entering gives a site that joins late the model, the
    optimizer and all in `state`, such as a scheduler and a dict with the step. Leaving waits until all sites have
    finished, and gives them the same weights. To go without waiting, call `group.leave()` and end the loop.
    An exception in the block takes this site out of the group at once.

    The mean change travels as `wire` says, and is applied by Nesterov SGD. By default `outer_lr` is 0.7 and
    `outer_momentum` is 0.9. With a `density` below 1, only that share of the changes travels, and the defaults are 1
    and 0.5. With `fragments`, the model is sent in so many parts, at different steps. A round is merged `delay` steps
    after its start, and training goes on meanwhile. Neither `fragments` nor `delay` may be above `every`. Give several
    optimizers as a list, in the order in which they step.

    Example:
        with ts.DiLoCo(group, model, optimizer, every=2):
            for _ in range(4):
                optimizer.zero_grad()
                model(inputs).sum().backward()
                optimizer.step()
    """

    def __init__(
        self,
        group: Group,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        every: int = 50,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        wire: Wire = "int8",
        state: Holder | Sequence[Holder] = (),
        fragments: int = 1,
        delay: int = 0,
        density: float = 1.0,
    ) -> None:
        if not isinstance(group, Group):
            raise TensorSwapError("BAD_ARGUMENT", f"group must be what ts.join returned, not {type(group).__name__}")
        if not isinstance(model, torch.nn.Module):
            raise TensorSwapError("BAD_ARGUMENT", f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._settings = checked(every, outer_lr, outer_momentum, wire, fragments, delay, density)
        self._optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        self._stepped = [inner for each in self._optimizers or [optimizer] for inner in hooks.hookable(each)]
        self._state: list[Any] = list(state) if isinstance(state, list | tuple) else [state]
        for holder in self._state:
            if not isinstance(holder, Stateful | MutableMapping):
                wanted = "dicts and objects with a state_dict"
                raise TensorSwapError("BAD_ARGUMENT", f"state takes {wanted}, not {type(holder).__name__}")
        self._group = group
        self._model = model
        self._run: Run | None = None
        self._loaded: checkpoint.State | None = None
        self._hooks: ExitStack | None = None
        self._first_step: FirstStep | None = None

    @property
    def outer_steps(self) -> int:
        """How many outer steps have gone into the outer weights. Each fragment's round counts as one."""
        if self._loaded:
            return int(self._loaded["outer"]["steps"])
        return self._run.replica.outer.steps if self._run else 0

    @property
    def last_round(self) -> Result | None:
        """The members and the metrics of the last round that was merged, or None before the first."""
        return self._run.last_round if self._run else None

    @property
    def waited_seconds(self) -> float:
        """How long training waited for the last round. If the link is the cause, a longer `delay` hides it."""
        return self._run.waited_seconds if self._run else 0.0

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of this rank's outer state. Save it beside the model, the optimizer and all in `state`.

        Every rank of every site saves its own. If a round is in flight, the call waits for its result and includes it.
        After the block, the state holds the outer momentum for a further block, which begins from the model's weights.

        Example:
            with ts.DiLoCo(group, model, optimizer) as diloco:
                saved = {"model": model.state_dict(), "diloco": diloco.state_dict()}
        """
        with plain_mode():
            return checkpoint.wrapped(self._current() or {}, self._group._site, self._views(), self._settings)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads what this rank's `state_dict` returned, under the same settings.

        Call it before the block. Entering then gives this site the group's state if that is newer. Inside the block,
        every site must call it at the same point, after it has loaded the model and the optimizer.

        Example:
            saved = ts.DiLoCo(group, model, optimizer).state_dict()
            diloco = ts.DiLoCo(group, model, optimizer)
            diloco.load_state_dict(saved)
        """
        with plain_mode():
            if self._hooks is None or self._run is None:
                self._loaded = checkpoint.unwrapped(state, self._group._site, self._views(), self._settings)
                return
            if self._run.has_joined_late:
                advice = "load checkpoints before the with block, so that the newer state replaces them"
                raise TensorSwapError("BAD_ARGUMENT", f"this site has just taken a running group's state; {advice}")
            with self._group._site.together():
                loaded = checkpoint.unwrapped(state, self._group._site, self._views(), self._settings)
            self._first_step = None
            self._run.begin(loaded or self._new_run().state())

    def __enter__(self) -> "DiLoCo":
        if hooks.is_hooked(self._model) or self._hooks is not None:
            raise TensorSwapError("BAD_ARGUMENT", "this model is inside a DiLoCo block already")
        self._group._check_present()
        try:
            with plain_mode():
                self._begin()
        except BaseException:
            self._group._close()
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._hooks is None or self._run is None:
            return
        self._hooks.close()
        self._hooks = None
        if error is not None:
            # The others would wait for this site's next round for as long as it stayed in the group.
            self._group._close()
        elif not self._group._has_left:
            try:
                self._check_stepped()
                self._run.finish()
            except BaseException:
                self._group._close()
                raise

    def _current(self) -> checkpoint.State | None:
        return self._run.state() if self._run and self._loaded is None else self._loaded

    def _views(self) -> Views:
        if self._run and self._hooks is not None:
            return self._run.replica.views
        return Views(self._group._site, self._model, self._stepped)

    def _new_run(self) -> Run:
        replica = Replica(self._group._site, self._views(), self._optimizers, self._settings)
        return Run(self._group, replica, self._settings, [self._model, *self._optimizers, *self._state])

    def _begin(self) -> None:
        site = self._group._site
        with site.together():
            run, state = self._new_run(), self._current()
            if self._run and self._loaded is None and self._run.replica.views.kinds() != run.replica.views.kinds():
                raise TensorSwapError("BAD_ARGUMENT", "the model has changed since the last block; make a new DiLoCo")
            site.agree({name: str(value) for name, value in asdict(self._settings).items()} | run.replica.views.kinds())
            # What cannot be sent is refused now, and not when a joiner comes for it.
            leaves_of(self._state)
            membership.check_settings(self._group, self._settings)
        self._run, self._loaded = run, None
        run.begin(state or None)
        self._first_step = FirstStep(run.replica.views)
        self._hooks = hooks.install(
            self._model,
            self._stepped,
            self._state,
            at_top=self._at_top,
            before_step=self._before_step,
            after_step=self._after_step,
        )

    def _check_stepped(self) -> None:
        """The block ends by writing the outer weights, which would undo all that another optimizer has done."""
        is_lost = self._first_step is not None and self._first_step.changed_share() > 0
        if any(self._group._site.gather(is_lost)):
            raise TensorSwapError("BAD_ARGUMENT", NEVER_STEPPED)

    def _at_top(self) -> None:
        assert self._run is not None
        if self._first_step is not None:
            self._first_step.note_pass()
        self._run.at_top()

    def _end_watch(self) -> None:
        watch, self._first_step = self._first_step, None
        if watch is not None:
            watch.note_step()

    def _after_step(self) -> None:
        assert self._run is not None
        # A step that a scaler skips comes only here, and may be followed by a merge.
        self._end_watch()
        self._run.after_step()

    def _before_step(self) -> None:
        assert self._run is not None
        self._end_watch()
        for name, _ in self._run.replica.views.unknown_to(self._stepped):
            advice = "put it in the model before the block, frozen if need be"
            raise TensorSwapError("BAD_ARGUMENT", f"{name} was not there when the DiLoCo block began; {advice}")
        with plain_mode():
            self._run.replica.note_unfrozen()
