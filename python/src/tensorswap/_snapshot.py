"""A model's files as a folder on this machine. Nothing here needs torch."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ._arguments import path_argument, refuse_other_spellings
from ._errors import TensorSwapError, disk_error
from ._model import connect_for
from ._progress import progress
from ._tickets import ModelName, local_path, model_argument

Globs = str | Sequence[str] | None


def snapshot(
    model: ModelName,
    *,
    weights: bool = True,
    include: Globs = None,
    exclude: Globs = None,
    dir: str | os.PathLike[str] | None = None,
    refresh: bool = False,
    **options: Any,
) -> str:
    """Returns the path of a whole, verified copy of a model, and fetches only what that copy lacks.

    `model` is as for `tensorswap.torch.open`. With `weights=False` the folder has all but the weights, and vLLM's
    `load_format="tensorswap"` can tell from it where those are. `include` and `exclude` choose files by glob. Without
    `dir`, the copy is in the Hub cache or the home. `refresh` asks the Hub or S3 what the name means now. `options`
    are the peer options.

    Example:
        import tensorswap
        print(tensorswap.snapshot(ticket, weights=False))
    """
    refuse_other_spellings("snapshot", options, local_dir="dir")
    globs = {
        name: [given] if isinstance(given, str) else given
        for name, given in (("include", include), ("exclude", exclude))
    }
    target = None if dir is None else path_argument("dir", dir)
    if (source := local_path(model)) is not None and (recorded := model_of_folder(source)) is not None:
        model, source = recorded, local_path(recorded)
    if source is not None and os.path.isdir(source):
        if target is not None and os.path.isdir(target) and os.path.samefile(source, target):
            return target
        if target is None and weights is True and not include and not exclude:
            return source
    with progress("Fetching the model"), connect_for(model, options) as bridge:
        request = {"weights": weights, "dir": target, "refresh": refresh, **globs}
        path: str = bridge.call("snapshot.get", model=model_argument(model), **request)["path"]
    if not os.path.isdir(path) or not os.listdir(path):
        advice = "mount it at the same path, or give a peer option, such as timeout=30, to fetch without the daemon"
        raise TensorSwapError("BAD_PATH", f"the daemon has the model in {path}, which is not visible here; {advice}")
    return path


def _read_record(path: Path) -> dict[str, Any] | None:
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise disk_error(f"read {path}", error) from None
    except ValueError:
        record = None
    if not isinstance(record, dict) or record.get("format") != 1:
        raise TensorSwapError("DAMAGED", f"{path} is damaged or of a later release; call snapshot again")
    return record


def model_of_folder(folder: str | os.PathLike[str]) -> str | None:
    """The model whose weights belong to a folder from `snapshot(weights=False)`, or None for any other folder.

    The text names one version for good, and may hold a secret.
    """
    record = _read_record(Path(folder, ".tensorswap", "snapshot.json"))
    if record is None or not isinstance(model := record.get("model"), str):
        return None
    # A later `get` may have put another model in the folder.
    state = _read_record(Path(folder, ".tensorswap", "state.json"))
    return model if state is not None and state.get("root") == record.get("root") else None
