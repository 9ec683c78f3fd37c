"""`--load-format tensorswap`. It is vLLM's default loader with another source of tensors, so it has the same checks."""

import copy
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from typing import Any

import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.models.utils import PPMissingLayer

from .._errors import TensorSwapError
from .._progress import progress
from .._snapshot import snapshot
from ..torch._destinations import destination_on
from ._agreement import open_agreed
from ._plugin import logger
from ._sources import Plan, SharedModel, Source
from ._start import find, headers_through, plan_of, reads_everything

# A draft model is often in the same checkpoint, and is loaded next. So the fetched blocks are kept for this long.
DRAFT_WAIT_SECONDS = 60

Weights = Generator[tuple[str, torch.Tensor], None, None]


def _in_other_stages(model: torch.nn.Module) -> Callable[[str], bool]:
    """Tells the tensors of the numbered layers that pipeline parallelism has put on other ranks."""
    missing = (name for name, module in model.named_modules() if isinstance(module, PPMissingLayer))
    # Embeddings that this stage lacks may still be the weights of its head.
    prefixes = tuple(f"{name}." for name in missing if re.search(r"\.\d+$", name))
    if not prefixes or (mapper := getattr(model, "hf_to_vllm_mapper", None)) is None:
        return lambda name: name.startswith(prefixes)
    return lambda name: any(mapped.startswith(prefixes) for mapped in mapper.apply_list([name]))


class Loader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        ordinary = copy.copy(load_config)
        ordinary.load_format, ordinary.model_loader_extra_config = "auto", {}
        super().__init__(ordinary)
        self._config = load_config
        self._plan: Plan
        self._config_format = "auto"
        # The engine's own model, by vLLM's name for it, if it was opened before its tensors are asked for.
        self._opened: dict[str, SharedModel] = {}
        self._is_starting = False
        self._is_elsewhere: Callable[[str], bool] = lambda _: False

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        """Opens the model first, so that it arrives while vLLM builds its layers."""
        plan, speculation = self._use(model_config), vllm_config.speculative_config
        is_draft = speculation and model_config is speculation.draft_model_config is not speculation.target_model_config
        # Only the last stage of a pipeline loads a draft, so the others would not answer.
        opened = self._open(model_config, together=not (is_draft or plan.is_agreed))
        plan.is_agreed = self._is_starting = True
        try:
            if opened is not None and not is_draft and reads_everything(vllm_config.parallel_config):
                opened.start_fetching()
            with headers_through(plan, self._config_format, self._opened):
                model = super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
            if opened is not None and opened.is_early and opened.tensors:
                # A model may stop reading when it has all that it wants, and so never reach the check.
                opened.finish_fetching()
            if opened is not None and speculation and not is_draft:
                timer = threading.Timer(DRAFT_WAIT_SECONDS, self._opened.pop(model_config.model).close)
                timer.daemon = True
                timer.start()
            return model
        finally:
            self._is_starting = False
            self._close()

    def download_model(self, model_config: Any) -> None:
        """From peers, the blocks are kept until this loader has loaded them."""
        self._use(model_config)
        if (opened := self._open(model_config, together=False)) is not None:
            opened.finish_fetching()

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        """The version that the engine has loaded before, unless `reload_weights` has been given another path."""
        plan, path = self._use(model_config), model_config.model
        self._is_elsewhere = _in_other_stages(model)
        # vLLM clears the revision with each path that it is given, even if that is the same as the last.
        is_new = (path, None) not in plan.fixed or (path in plan.reloaded and model_config.revision is None)
        if is_new and not self._is_starting and plan.is_agreed:
            plan.fixed.pop((path, None), None)
            is_fetched = not isinstance(plan.find(path, model_config.revision), str)
            if is_fetched and (opened := self._open(model_config, together=True)) is not None:
                plan.reloaded.add(path)
                model_config.revision = opened.identity
        return self._closing_after(super().get_all_weights(model_config, model))

    def _use(self, model_config: Any) -> Plan:
        self._plan = plan_of(self._config, model_config)
        self._config_format = model_config.config_format
        self.enable_weights_track = self._plan.weights_track
        return self._plan

    def _open(self, model_config: Any, together: bool) -> SharedModel | None:
        plan, path = self._plan, model_config.model

        def find_source() -> Source | str:
            return find(plan, path, model_config.revision, self._config_format)

        if together:
            opened = open_agreed(find_source, lambda source: plan.open(source, path))
        else:
            opened = None if isinstance(source := find_source(), str) else plan.open(source, path)
        self._close()
        if opened is not None:
            self._opened[path] = opened
        return opened

    def _close(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()

    def _closing_after(self, weights: Weights) -> Weights:
        try:
            yield from weights
        finally:
            if not self._is_starting:
                self._close()

    def _get_weights_iterator(self, source: Any) -> Weights:
        path, subfolder = source.model_or_path, source.subfolder
        found = find(self._plan, path, source.revision, self._config_format, subfolder)
        if isinstance(found, str):
            yield from self._from_folder(source, found)
            return
        patterns = source.allow_patterns_overrides
        # torchao needs each file's metadata, and a model that names its own files may name any kind.
        if patterns is None and self.load_config.safetensors_load_strategy != "torchao":
            held = None if subfolder else self._opened.get(path)
            with nullcontext(held) if held else closing(self._plan.open(found, path, subfolder)) as model:
                if model.tensors:
                    yield from self._stream(model, source)
                    return
            patterns = ["*.bin", "*.pt"]
        include = [f"{subfolder}/{each}" if subfolder else each for each in patterns or ["*.safetensors*"]]
        yield from self._from_folder(source, snapshot(found.name, include=include, **self._plan.peer.options))

    def _from_folder(self, source: Any, folder: str) -> Any:
        try:
            return super()._get_weights_iterator(dataclasses.replace(source, model_or_path=folder))
        except RuntimeError as error:
            if "Cannot find any model weights" not in str(error):
                raise
            advice = 'use tensorswap.snapshot(model, weights=False), or name the "model" in model_loader_extra_config'
            problem = f"{folder} has no weights, and does not say where they are"
            raise TensorSwapError("NOT_FOUND", f"{problem}; {advice}") from None

    def _stream(self, model: SharedModel, source: Any) -> Weights:
        def is_needed(name: str) -> bool:
            if source.is_unused_weight is not None and source.is_unused_weight(name):
                return False
            return not (should_skip_weight(name, self.local_expert_ids) or self._is_elsewhere(source.prefix + name))

        names = [name for name in model.tensors if is_needed(name)]
        total_bytes = sum(model.tensors[name].nbytes for name in names)
        about = (len(names), len(model.tensors), total_bytes, model.identity)
        logger.info("Streaming %d of %d tensors (%d bytes) through TensorSwap, at version %s", *about)
        self.counter_before_loading_weights: float = self.counter_before_loading_weights or time.perf_counter()
        if not names:
            return
        if model.is_early:
            # A file's hash needs all of it, whichever tensors this rank takes.
            model.start_fetching()
        to = destination_on(torch.device("cpu"))
        pick = [re.sub(r"[*?[]", r"[\g<0>]", name) for name in names]
        with progress("Loading weights", total_bytes) as bar, closing(model.read("stream", to, tensors=pick)) as items:
            bar.is_on &= self.load_config.use_tqdm_on_load
            for info, data in items:
                bar.update(info["byteLength"])
                yield source.prefix + info["name"], to.tensor(info, data)
        if model.is_early:
            model.finish_fetching()
