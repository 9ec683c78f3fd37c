"""The copies of a vLLM update between the host and a CUDA device. They need torch, and no vLLM."""

import unittest

import torch

from tensorswap.vllm._layer_weights import LayerWeights, host_tensor, wait_for


@unittest.skipUnless(torch.cuda.is_available(), "it needs a CUDA device")
class TestLayerWeights(unittest.TestCase):
    def test_a_cuda_graph_sees_the_new_weights_and_then_the_old_ones_again(self):
        torch.manual_seed(0)
        device = torch.device("cuda", torch.cuda.current_device())
        layer = torch.nn.Linear(2048, 2048, bias=False, device=device).requires_grad_(False)
        old, graph = layer.weight.cpu(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            seen = layer.weight.clone()

        new = host_tensor(layer.weight, device).normal_()
        self.assertTrue(new.is_pinned())
        update = LayerWeights(layer, {"weight": new})
        for weights, expected in [(update, new), (update.replaced(), old)]:
            weights.copy_to_layer()
            wait_for(device)
            graph.replay()
            self.assertTrue(torch.equal(seen.cpu(), expected))
