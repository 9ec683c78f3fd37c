apiVersion: v2
name: tensorswap
description: A TensorSwap daemon on every node, with a Hugging Face Hub mirror for that node's pods
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release in which internalTrafficPolicy is stable.
kubeVersion: ">=1.26.0-0"
