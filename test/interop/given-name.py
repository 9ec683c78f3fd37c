"""Saves a tiny model to a folder, or loads one by its name, and prints a sum of its weights."""

import sys

from transformers import AutoModel, BertConfig, BertModel

action, where = sys.argv[1:]
if action == "save":
    config = BertConfig(vocab_size=64, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    model = BertModel(config)
    model.save_pretrained(where)
else:
    model = AutoModel.from_pretrained(where)
print(sum(weight.double().sum().item() for weight in model.parameters()))
