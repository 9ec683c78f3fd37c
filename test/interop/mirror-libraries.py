"""Uses each library as any program would, through HF_ENDPOINT, and prints what came of it."""

import json
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, pipeline

TEXT = "weights from a peer"
api = HfApi()
info = api.model_info("org/classifier")
assert info.sha is not None
api.auth_check("org/classifier")
painter = DiffusionPipeline.from_pretrained("org/painter")
picture = painter(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np").images

result = {
    "info": [info.id, info.sha, info.pipeline_tag, info.library_name, info.tags],
    "branches": [[each.name, each.ref, each.target_commit] for each in api.list_repo_refs("org/classifier").branches],
    "files": sorted(api.list_repo_files("org/painter")),
    "exists": [api.file_exists("org/classifier", name) for name in ["config.json", "nothing.json"]],
    "shortCommit": Path(hf_hub_download("org/classifier", "config.json", revision=info.sha[:7])).parent.name,
    "oldName": [api.model_info("classifier").id, AutoConfig.from_pretrained("classifier").model_type],
    "pipeline": pipeline(model="org/classifier")(TEXT),
    "embedding": SentenceTransformer("org/embedder").encode(TEXT).tolist(),
    "picture": picture.tolist(),
    "snapshot": Path(snapshot_download("org/classifier")).name,
}
print(json.dumps(result))
