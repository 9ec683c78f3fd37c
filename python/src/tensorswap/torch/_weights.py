import re
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from .._arguments import refuse_other_spellings
from .._errors import TensorSwapError
from .._model import Model, TensorInfo, connect_for, take_open_options
from .._progress import Bar, progress
from .._tickets import ModelName
from ._destinations import checked_device, destination_on

Device = torch.device | str | int
Layers = range | tuple[int, int] | int | str


def _layer_range(layers: Layers | None) -> dict[str, int] | None:
    match layers:
        case None:
            return None
        case int():
            return {"first": layers, "last": layers}
        case range() if layers.step == 1 and layers:
            return {"first": layers[0], "last": layers[-1]}
        case str() if found := re.fullmatch(r"(\d+)(?:-(\d+))?", layers):
            return {"first": int(found[1]), "last": int(found[2] or found[1])}
        case tuple() if len(layers) == 2:
            return {"first": layers[0], "last": layers[1]}
    raise TensorSwapError("BAD_ARGUMENT", f"layers must be like range(16, 32), (16, 31), '16-31' or 7, not {layers!r}")


def iter_weights(
    model: ModelName,
    *,
    device: Device = "cpu",
    layers: Layers | None = None,
    tensors: str | Sequence[str] | None = None,
    **options: Any,
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Yields each name and tensor in computation order, while later ones arrive. The caller may keep the tensors.

    `layers` selects numbered layers, and `tensors` selects by glob. `model` and `options` are as for `open`.

    Example:
        for name, tensor in ts.iter_weights(ticket, layers=range(15, 30)):
            print(name, tensor.shape)
    """
    refuse_other_spellings("iter_weights", options)
    device = checked_device(device)
    pick = {"layers": _layer_range(layers), "tensors": [tensors] if isinstance(tensors, str) else tensors}
    choice = take_open_options(options)
    # No thread draws this bar, so a loop that has been left unfinished does not go on writing to the terminal.
    with connect_for(model, options) as bridge, closing(Bar("Loading weights")) as bar:
        with progress("Opening the model"):
            opened = Model(bridge, model, **choice)
        if bar.is_on and layers is None and tensors is None:
            bar.set(0, sum(info.nbytes for info in opened.list()[1].values()))
        to = destination_on(device)
        with closing(opened.read("stream", to, **pick)) as items:  # type: ignore[arg-type]
            for info, data in items:
                bar.update(info["byteLength"])
                bar.draw()
                yield info["name"], to.tensor(info, data)
        opened.finish()


class Weights:
    """An open model, from `open`. Any number of threads may read from it. The end of a `with` block closes it."""

    def __init__(self, model: Model, device: torch.device) -> None:
        files, tensors = model.list()
        self.files: Mapping[str, int] = files
        """The size of each file, by path."""
        self.tensors: Mapping[str, TensorInfo] = tensors
        """The tensors of its weight files, by name and in computation order."""
        self._model = model
        self._device = device
        self._close = weakref.finalize(self, model.close)

    @property
    def root(self) -> str:
        """The CID that names the model's contents. With `early`, it raises `NO_ROOT` until all of the model is held."""
        return self._model.root

    def tensor(
        self, name: str, *, slice: tuple[int, int, int] | None = None, device: Device | None = None
    ) -> torch.Tensor:
        """Fetches one tensor.

        `slice` is `(dim, start, end)`, with `end` left out. Only the blocks that hold part of the slice are fetched.

        Example:
            with ts.open(ticket) as weights:
                rows = weights.tensor("model.embed_tokens.weight", slice=(0, 0, 16))
        """
        cut = None
        if slice is not None:
            if not isinstance(slice, tuple | list) or len(slice) != 3:
                raise TensorSwapError("BAD_ARGUMENT", f"slice must be (dim, start, end), not {slice!r}")
            dim, start, end = slice
            if isinstance(dim, int) and name in self.tensors and -len(self.tensors[name].shape) <= dim < 0:
                dim += len(self.tensors[name].shape)
            cut = {"dim": dim, "start": start, "end": end}
        to = destination_on(self._device if device is None else checked_device(device))
        return to.tensor(*self._model.read_one("tensor", to, name=name, slice=cut))

    def file(self, path: str) -> bytes:
        """Fetches one file into memory.

        Example:
            with ts.open(ticket) as weights:
                print(weights.file("config.json").decode())
        """
        return self._model.read_file(path)

    def close(self) -> None:
        """Closes the model. Tensors that have been fetched stay valid.

        With `early`, it raises `BAD_CHECKSUM` if bytes that were fetched have proved wrong.

        Example:
            weights = ts.open(ticket)
            norm = weights.tensor("model.norm.weight")
            weights.close()
        """
        try:
            self._model.finish()
        finally:
            self._close()

    def __enter__(self) -> "Weights":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(model: ModelName, *, device: Device = "cpu", **options: Any) -> Weights:
    """Opens a model, from which tensors can then be fetched in any order.

    `model` is a ticket, a root, a channel's ticket with or without `@number`, an `hf://` or `s3://` name, `@path`
    for a file that holds one, or a local folder. From peers only the manifest is fetched. `options` are `subfolder`,
    `variant`, `include`, `exclude`, `early`, `refresh` and the peer options.

    Example:
        with ts.open(ticket) as weights:
            for name, info in weights.tensors.items():
                print(name, info.dtype, info.shape)
    """
    refuse_other_spellings("open", options)
    device = checked_device(device)
    choice = take_open_options(options)
    bridge = connect_for(model, options)
    try:
        with progress("Opening the model"):
            return Weights(Model(bridge, model, keep=True, **choice), device)
    except BaseException:
        bridge.close()
        raise
