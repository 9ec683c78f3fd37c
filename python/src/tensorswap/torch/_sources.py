"""Turns what `publish` is given into the tensors and the small files of a version."""

import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .._errors import TensorSwapError, disk_error
from ._channel_files import TensorSpec
from ._gathering import Gatherer, layout_of
from ._lockstep import Lockstep
from ._model_state import ModelState, without_wrappers
from ._steps import Cast, Step, cast_to, plain_step
from ._update_adapter import MERGED_MARK

Write = Callable[[str, torch.Tensor], object]

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass
class TensorStream:
    """Whole tensors that come one at a time, in the order of `specs`, which gives their names, dtypes and shapes.

    Making them may take collectives, so every rank runs through all of them. Only those of rank 0 are read.
    """

    specs: Sequence[tuple[str, torch.dtype, Sequence[int]]]
    tensors: Iterable[tuple[str, torch.Tensor | None]]


@dataclass
class Contents:
    """What a version will have. It is the same on every rank."""

    specs: dict[str, TensorSpec]
    steps: list[Step] = field(default_factory=list)
    header: dict[str, str] = field(default_factory=dict)
    save_settings: Callable[[Path], object] | None = None

    def facts(self) -> dict[str, str]:
        """What the ranks must agree on. The outputs of a step follow from its inputs, and may be thousands."""
        if not self.steps:
            return {name: f"{spec.dtype} {list(spec.shape)}" for name, spec in self.specs.items()}
        return {each.name: layout_of(each) for step in self.steps for each in step.inputs}


def contents_of(source: object, dtype: torch.dtype | None) -> Contents:
    if dtype is not None and dtype not in _DTYPES:
        raise TensorSwapError("BAD_ARGUMENT", f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
    cast = cast_to(dtype)
    if isinstance(source, TensorStream):
        specs = [
            (without_wrappers(name), TensorSpec(cast(name, own), tuple(shape))) for name, own, shape in source.specs
        ]
        return Contents(_by_name(specs))
    if isinstance(source, Mapping):
        return _from_steps([plain_step(name, tensor, cast) for name, tensor in source.items()])
    if isinstance(source, torch.nn.Module):
        return _from_model(source, dtype, cast)
    problem = f"publish takes a model, a state dict or a path, not {type(source).__name__}"
    raise TensorSwapError("BAD_ARGUMENT", problem)


def _from_model(model: torch.nn.Module, dtype: torch.dtype | None, cast: Cast) -> Contents:
    state = ModelState()
    state.visit(model)
    # No model can be one of transformers' unless that has been imported, which takes seconds.
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is not None and isinstance(state.modules[""], modeling.PreTrainedModel):
        from ._saved_model import saved_model

        steps, save_settings = saved_model(model, state, dtype)
        contents = _from_steps(steps)
        contents.save_settings = save_settings
    else:
        contents = _from_steps(state.steps(model, cast))
    if state.has_adapter:
        contents.header[MERGED_MARK] = "true"
    return contents


def _from_steps(steps: list[Step]) -> Contents:
    # The file has wider elements first, and it is written fastest from front to back.
    steps.sort(key=lambda step: -max((spec.dtype.itemsize for spec in step.outputs.values()), default=0))
    return Contents(_by_name(pair for step in steps for pair in step.outputs.items()), steps)


def _by_name(pairs: Iterable[tuple[str, TensorSpec]]) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for name, spec in pairs:
        if name in specs:
            raise TensorSwapError("BAD_ARGUMENT", f"two tensors would be published as {name}")
        specs[name] = spec
    return specs


def run_steps(lockstep: Lockstep, steps: Sequence[Step], write: Write) -> None:
    """`write` is called on rank 0 only."""
    gatherer = Gatherer(lockstep, [each for step in steps for each in step.inputs])

    # As a function, it frees each step's tensors before the next step gathers its own.
    def run(step: Step) -> None:
        whole: list[Any] = [gatherer.whole(each) for each in step.inputs]
        if lockstep.rank == 0:
            made = step.make(whole)
            whole.clear()
            for name in step.outputs:
                write(name, made.pop(name))

    for step in steps:
        run(step)


def run_stream(tensors: Iterator[tuple[str, torch.Tensor | None]], dtype: torch.dtype | None, write: Write) -> None:
    cast = cast_to(dtype)
    for name, tensor in tensors:
        if tensor is None:
            raise TensorSwapError("BAD_ARGUMENT", f"rank 0 does not hold {name}, and it must hold every tensor in turn")
        write(without_wrappers(name), tensor.to(cast(name, tensor.dtype)))


def saved_files(what: str, save: Callable[[Path], object]) -> dict[str, bytes]:
    """The files that `save` writes into a folder."""
    try:
        with tempfile.TemporaryDirectory(prefix="tensorswap-") as name:
            folder = Path(name)
            save(folder)
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    except OSError as error:
        raise disk_error(f"save {what} in a temporary folder", error) from None
    except (TypeError, ValueError) as error:
        raise TensorSwapError("BAD_ARGUMENT", f"cannot save {what}: {' '.join(str(error).split())}") from error


class TokenizerFiles:
    """Saving a large vocabulary takes longer than many an update, so it is done again only after a change."""

    def __init__(self) -> None:
        self._tokenizer: object = None
        self._description = ""
        self._files: dict[str, bytes] = {}

    def of(self, tokenizer: Any) -> dict[str, bytes]:
        if tokenizer is None:
            return {}
        if not hasattr(tokenizer, "save_pretrained") or isinstance(tokenizer, torch.nn.Module):
            problem = f"tokenizer must be a tokenizer or a processor of transformers, not {type(tokenizer).__name__}"
            raise TensorSwapError("BAD_ARGUMENT", problem)
        # A tokenizer's repr has its size, its settings and its special and added tokens.
        parts = (tokenizer, getattr(tokenizer, "tokenizer", None))
        settings = ("chat_template", "init_kwargs", "add_bos_token", "add_eos_token")
        description = repr([tokenizer, *(getattr(part, key, None) for part in parts for key in settings)])
        if tokenizer is not self._tokenizer or description != self._description:
            self._files = saved_files("the tokenizer", tokenizer.save_pretrained)
            self._tokenizer, self._description = tokenizer, description
        return self._files
