"""What happens while vLLM makes an engine's config, which is long before it starts the ranks.

vLLM has no hook there, so `_hooks` wraps its `create_engine_config` for the engines that ask for this format.
"""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from .._arguments import path_argument
from .._errors import TensorSwapError
from .._snapshot import model_of_folder
from ._sources import Plan, SharedModel, Source

PLAN = "plan"


def _new_plan(config: object, path: str, hf_token: object, download_dir: str | None) -> Plan:
    env = {"HF_TOKEN": hf_token, "HF_HUB_CACHE": download_dir and path_argument("download_dir", download_dir)}
    return Plan(config, path, {name: value for name, value in env.items() if isinstance(value, str)})


def plan_of(load_config: Any, model_config: Any) -> Plan:
    """The plan in the config. One that vLLM did not make from its arguments gets its plan here."""
    config = load_config.model_loader_extra_config
    if not (isinstance(config, dict) and isinstance(config.get(PLAN), Plan)):
        plan = _new_plan(config, model_config.model, model_config.hf_token, load_config.download_dir)
        config = load_config.model_loader_extra_config = {PLAN: plan}
    found: Plan = config[PLAN]
    return found


def find(plan: Plan, path: str, revision: str | None, config_format: str, subfolder: str | None = None) -> Source | str:
    """Takes Mistral's own layout of the weights where vLLM takes its config, since the names differ."""
    is_mistral = config_format == "mistral"
    if config_format == "auto" and subfolder is None and (path, None) not in plan.fixed and plan.is_hub_id(path):
        from vllm.transformers_utils.repo_utils import is_mistral_model_repo

        is_mistral = is_mistral_model_repo(path, revision=revision)
    return plan.find(path, revision, subfolder, is_mistral)


def reads_everything(parallel: Any) -> bool:
    """Whether the ranks on a host need all the tensors between them."""
    is_on_one_host = parallel.nnodes == 1 and parallel.distributed_executor_backend != "ray"
    skips = parallel.pipeline_parallel_size > 1 or parallel.enable_ep_weight_filter
    return bool(is_on_one_host or not skips)


def _will_have_ranks_here(args: Any) -> bool:
    is_extra_server = args._api_process_count > 1 and args._api_process_rank >= 0
    uses_ray = "ray" in (args.distributed_executor_backend, args.data_parallel_backend)
    return not (is_extra_server or uses_ray or args.data_parallel_size_local == 0)


@contextmanager
def headers_through(plan: Plan, config_format: str, opened: Mapping[str, SharedModel]) -> Iterator[None]:
    """vLLM learns from the files' headers whether the head is really tied, and which layers are quantized.

    In a folder that has no weights it would find none, and build another model than an ordinary load does.
    """
    from vllm.transformers_utils import config

    read_folder = config._read_safetensors_metadata_in_dir

    def read(folder: Path) -> Any:
        path = next((path for path in plan.paths if Path(path) == folder), str(folder))
        source = find(plan, path, None, config_format)
        if isinstance(source, str):
            return read_folder(Path(source))
        with nullcontext(opened[path]) if path in opened else closing(plan.open(source, path)) as model:
            return {name: {"dtype": info.dtype, "shape": list(info.shape)} for name, info in model.tensors.items()}

    # It remembers its answer for a folder, which another engine may use with other weights.
    config.checkpoint_has_lm_head.cache_clear()
    config._read_safetensors_metadata_in_dir = read
    try:
        yield
    finally:
        config._read_safetensors_metadata_in_dir = read_folder
        config.checkpoint_has_lm_head.cache_clear()


def _check_tokenizer(args: Any) -> None:
    """A trainer publishes a tokenizer only if asked to. Without one, transformers blames a missing library."""
    if args.skip_tokenizer_init or args.tokenizer not in (None, args.model) or not os.path.isdir(args.model):
        return
    names = [name for name in os.listdir(args.model) if ".safetensors" not in name]
    if {*names} <= {".tensorswap", "config.json", "generation_config.json"} and model_of_folder(args.model):
        advice = "name one with --tokenizer, publish with tokenizer=, or pass --skip-tokenizer-init"
        raise TensorSwapError("NOT_FOUND", f"the snapshot {args.model} has no tokenizer; {advice}")


def configure(args: Any, create: Callable[[], Any]) -> Any:
    """Fixes the version, starts to fetch it, and gives vLLM's config with the plan in it."""
    if "://" in args.model:
        advice = "give it the folder from tensorswap.snapshot(name, weights=False)"
        raise TensorSwapError("BAD_ARGUMENT", f"vLLM cannot read its config from {args.model}; {advice}")
    _check_tokenizer(args)
    plan = _new_plan(args.model_loader_extra_config, args.model, args.hf_token, args.download_dir)
    is_fetched = _will_have_ranks_here(args) and reads_everything(args)
    opened: dict[str, SharedModel] = {}
    with ExitStack() as stack:

        def start(path: str, revision: str | None) -> None:
            source = find(plan, path, revision, args.config_format)
            if isinstance(source, Source):
                opened[path] = stack.enter_context(closing(plan.open(source, path)))
                if is_fetched:
                    opened[path].start_fetching()

        # A Hub id waits for vLLM to choose the commit.
        if plan.has_model or os.path.isdir(args.model):
            start(args.model, None)
        with headers_through(plan, args.config_format, opened):
            config = create()
        if (config.model_config.model, None) not in plan.fixed:
            start(config.model_config.model, config.model_config.revision)
        config.load_config.model_loader_extra_config = {PLAN: plan}
        if is_fetched:
            for model in opened.values():
                model.close_after_others()
            # If the engine fails before any rank comes, the fetch ends when its config is dropped.
            weakref.finalize(config, stack.pop_all().close)
    return config
