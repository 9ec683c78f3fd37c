"""What every rank of site_support.py needs, imported once by the process that they are all forked from."""

import gc

import group_support  # noqa: F401
import torch
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
import torch.distributed.tensor

from tensorswap.torch import DiLoCo, join  # noqa: F401

torch.set_num_threads(1)
# An optimizer's first step imports the compiler and more. No backward pass runs here, since it would start threads.
_parameter = torch.nn.Parameter(torch.zeros(1))
_parameter.grad = torch.zeros(1)
torch.optim.AdamW([_parameter]).step()
# A collection in a rank would otherwise visit, and so copy, every page of these modules.
gc.freeze()
