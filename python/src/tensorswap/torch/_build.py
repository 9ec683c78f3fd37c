"""Has transformers load a checkpoint. It reads every setting for itself, and only the reading of weights is ours."""

import json
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from .._errors import TensorSwapError, TensorSwapWarning, some_of
from .._prefetch import Checkpoint, Prefetch
from .._small_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_of_adapter, keep_small_files, write_files
from ._auto_device import refuse_disk, resolve_device
from ._checkpoint_view import INDEX, ReadTensor, checkpoint_view
from ._dtypes import tensor_over, torch_layout
from ._load_hooks import hooked_load
from ._pending import Build, Pending, Values
from ._placing import fill_in_background, move_as_they_arrive, move_without_waiting


@dataclass(frozen=True)
class Request:
    """The arguments of `from_pretrained`."""

    model_class: Any
    lazy: bool
    allow_missing: bool
    device: Any
    model_kwargs: dict[str, Any]
    home: str
    # The model's path as the caller wrote it, if it is a local folder.
    folder: str | None


def _settings(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    try:
        value = json.loads(checkpoint.small_files[name])
    except ValueError as error:
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"the model's {name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"the model's {name} is not a JSON object")
    return value


def _all_settings(checkpoint: Checkpoint, options: dict[str, Any]) -> list[dict[str, Any]]:
    config = _settings(checkpoint, "config.json")
    return [options, config, *(part for part in config.values() if isinstance(part, dict))]


def _check_choice(checkpoint: Checkpoint) -> None:
    """Refuses a model whose weights, for transformers, are in a file that the peer cannot offer."""
    named = _settings(checkpoint, "config.json").get("transformers_weights")
    if named and f"{checkpoint.prefix}{named}" not in checkpoint.paths:
        raise TensorSwapError("NOT_FOUND", f"the config's transformers_weights names {named}, which the model lacks")
    chosen = next(iter(checkpoint.tensors.values())).file.removeprefix(checkpoint.prefix)
    is_standard = named or chosen.startswith("model") or INDEX in checkpoint.small_files
    for pickle in ("pytorch_model.bin", "pytorch_model.bin.index.json"):
        if not is_standard and checkpoint.prefix + pickle in checkpoint.paths:
            advice = f"convert it to safetensors, or exclude it to load {chosen}"
            raise TensorSwapError("UNSUPPORTED_FORMAT", f"the model's weights are in {pickle}; {advice}")


def _check_files(checkpoint: Checkpoint) -> None:
    files, where = checkpoint.small_files, checkpoint.prefix or "its top folder"
    if ADAPTER_CONFIG in files and not checkpoint.tensors:
        base = _settings(checkpoint, ADAPTER_CONFIG).get("base_model_name_or_path") or "another model"
        advice = "load that, save the adapter with `tensorswap get`, and give its folder to `model.load_adapter`"
        raise TensorSwapError("NOT_FOUND", f"the model is only an adapter for {base}; {advice}")
    if not checkpoint.tensors:
        raise TensorSwapError("NOT_FOUND", f"the model has no safetensors file in {where}")
    if "config.json" not in files:
        raise TensorSwapError("NOT_FOUND", f"the model has no config.json in {where}")
    # transformers passes over a generation config that it cannot parse, and generates with other settings.
    for name in files.keys() & {"config.json", "generation_config.json", ADAPTER_CONFIG}:
        _settings(checkpoint, name)
    _check_choice(checkpoint)
    if ADAPTER_CONFIG in files:
        without = "or pass exclude='adapter_*' for the model without it"
        if not any(name in files for name in ADAPTER_WEIGHTS):
            raise TensorSwapError("NOT_FOUND", f"the model's adapter has no {ADAPTER_WEIGHTS[0]}; add that, {without}")
        if not transformers.utils.is_peft_available():
            raise TensorSwapError("UNSUPPORTED_FORMAT", f"the model has an adapter; install peft, {without}")


def _class_of(checkpoint: Checkpoint, given: Any) -> Any:
    config = _settings(checkpoint, "config.json")
    kind, names = config.get("model_type"), config.get("architectures")
    advice = "upgrade it, or pass model_class"
    if given is None and names and not hasattr(transformers, names[0]):
        raise TensorSwapError("UNSUPPORTED_FORMAT", f"transformers has no class {names[0]}; {advice}")
    given = given or (getattr(transformers, names[0]) if names else transformers.AutoModel)
    if mapping := getattr(given, "_model_mapping", None):
        if kind not in transformers.CONFIG_MAPPING:
            message = f"transformers {transformers.__version__} has no model type {kind!r}; {advice}"
            raise TensorSwapError("UNSUPPORTED_FORMAT", message)
        if transformers.CONFIG_MAPPING[kind] not in mapping:
            raise TensorSwapError("BAD_ARGUMENT", f"{given.__name__} has no class for a {kind} model")
    return given


def _check_request(request: Request) -> None:
    """Refuses what transformers would stumble over, with an error that names neither argument."""
    given, dtype = request.model_class, request.model_kwargs.get("dtype")
    # transformers' tokenizers, processors and configs have a `from_pretrained` too.
    is_model = isinstance(given, type) and (
        issubclass(given, torch.nn.Module)
        or hasattr(given, "_model_mapping")
        or not given.__module__.startswith("transformers.")
    )
    if given is not None and not (is_model and hasattr(given, "from_pretrained")):
        named = given.__name__ if isinstance(given, type) else f"an instance of {type(given).__name__}"
        raise TensorSwapError("BAD_ARGUMENT", f"model_class must be a class of models, such as AutoModel, not {named}")
    if isinstance(dtype, str) and dtype != "auto" and not isinstance(getattr(torch, dtype, None), torch.dtype):
        problem = f"dtype must be 'auto' or one of torch's, such as 'bfloat16', not {dtype!r}"
        raise TensorSwapError("BAD_ARGUMENT", problem)


def _check_report(name: str, report: dict[str, Any], if_missing: str = "", if_mismatched: str = "") -> None:
    if missing := sorted(report["missing_keys"]):
        problem = f"{name} needs {some_of(missing, 5)}, which the checkpoint lacks"
        raise TensorSwapError("NOT_FOUND", problem + if_missing)
    for key, has, needs in sorted(report["mismatched_keys"]):
        raise TensorSwapError("SHAPE_MISMATCH", f"{key} is {list(has)}, and {name} needs {list(needs)}{if_mismatched}")


def _check_new_weights(model: Any, report: dict[str, Any], request: Request) -> None:
    """Refuses the weights that transformers has initialised, or warns of them if the caller has allowed them."""
    name = type(model).__name__
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if new and new >= dict(model.named_parameters()).keys():
        # This is another model's checkpoint, and no new head.
        _check_report(name, report, ", and can use none of its weights", ", and can use none of the checkpoint")
    refused = {
        "missing_keys": () if request.allow_missing else report["missing_keys"],
        "mismatched_keys": () if request.model_kwargs.get("ignore_mismatched_sizes") else report["mismatched_keys"],
    }
    if_mismatched = "; to initialise it anew, put ignore_mismatched_sizes=True in model_kwargs"
    _check_report(name, refused, "; for a new head, pass allow_missing=True", if_mismatched)
    if new:
        message = f"{name} has newly initialised weights, which need training: {some_of(sorted(new), 20)}"
        warnings.warn(message, TensorSwapWarning, stacklevel=4)


def _reader(fetch: Prefetch, checkpoint: Checkpoint, get_build: Callable[[], Build | None]) -> ReadTensor:
    """With a build it gives pending tensors. Without one it waits for each tensor's bytes."""
    ranks = {name: rank for rank, name in enumerate(checkpoint.tensors)}
    tensors = checkpoint.tensors

    def take(name: str) -> torch.Tensor:
        return tensor_over(fetch.take(name), name, tensors[name].dtype, tensors[name].shape)

    def read(name: str) -> torch.Tensor:
        if (build := get_build()) is None:
            return take(name)
        dtype, shape = torch_layout(name, tensors[name].dtype, tensors[name].shape)
        values = Values(build, ranks[name], partial(fetch.wait_for, name), partial(take, name))
        return Pending(values, shape, dtype, torch.device("cpu"))

    return read


def _rename(model: Any, old: str, new: str) -> None:
    """Renames each part of a composite model and of its config, since transformers named them after the folder."""
    parts = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    configs = [part.config for part in parts]
    for config in configs:
        configs += [item for item in vars(config).values() if isinstance(item, transformers.PreTrainedConfig)]
    for named in (*parts, *configs):
        if named.name_or_path == old:
            named.name_or_path = new


def _load_adapter(model: Any, checkpoint: Checkpoint, options: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory(prefix="tensorswap-") as folder:
        write_files(Path(folder), {name: data for name, data in checkpoint.small_files.items() if is_of_adapter(name)})
        report = model.load_adapter(folder, options.get("adapter_name"))
    # Early releases of transformers 5 only log what is missing.
    if report is not None:
        _check_report(f"the adapter of {type(model).__name__}", vars(report))


def build_model(fetch: Prefetch, request: Request) -> Any:
    _check_request(request)
    lazy = request.lazy
    device, options = resolve_device(request.device, request.model_kwargs)
    checkpoint = fetch.take_checkpoint()
    _check_files(checkpoint)
    model_class = _class_of(checkpoint, request.model_class)
    # A quantizer gives weights classes of its own, which it can make only from tensors that have their memory.
    is_quantized = any(each.get("quantization_config") for each in _all_settings(checkpoint, options))
    build = Build() if (lazy or device.type != "cpu") and not is_quantized else None

    def on_device_map(device_map: dict[str, Any]) -> None:
        nonlocal build
        refuse_disk(device_map)
        # The hooks with which accelerate runs a model on several devices need the weights' memory too.
        if len(set(device_map.values())) > 1:
            build = None

    # Mismatches are let through only so that they are reported below, by name.
    fixed = {"output_loading_info": True, "ignore_mismatched_sizes": True, "trust_remote_code": False}
    with hooked_load(on_device_map), checkpoint_view(checkpoint, _reader(fetch, checkpoint, lambda: build)) as folder:
        try:
            model, report = model_class.from_pretrained(str(folder), **(options | fixed))
        except Exception:
            # transformers reports the failure of a weight that it converts with an error of its own.
            if fetch.error is None:
                raise
            raise fetch.error from None
    _check_new_weights(model, report, request)
    own_files = {name: data for name, data in checkpoint.small_files.items() if not is_of_adapter(name)}
    _rename(model, str(folder), request.folder or checkpoint.repo or str(keep_small_files(own_files, request.home)))
    if ADAPTER_CONFIG in checkpoint.small_files:
        with hooked_load(refuse_disk):
            _load_adapter(model, checkpoint, options)
    if build is not None:
        if device.type != "cpu":
            (move_without_waiting if lazy else move_as_they_arrive)(model, device)
        build.is_over = True
    if build is not None and lazy:
        fetch.warn_if_wrong()
        fill_in_background(model, fetch.cancel)
    else:
        fetch.wait_until_checked()
        fetch.cancel()
        model = model if device.type == "cpu" else model.to(device)
    return (model, report) if options.get("output_loading_info") else model
