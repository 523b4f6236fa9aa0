"""Writes minilm.pt2: all-MiniLM-L6-v2 with its pooling, for any batch of up to 64 sentences of up to 256 tokens."""

import torch
from torch.export import Dim
from transformers import AutoModel

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        sums = (tokens * attention_mask[..., None]).sum(dim=1)
        return {"embeddings": torch.nn.functional.normalize(sums)}


if __name__ == "__main__":
    example = torch.ones(2, 8, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
    sizes = {0: Dim("batch", min=1, max=64), 1: Dim("length", min=2, max=256)}
    torch.export.save(torch.export.export(Embedder().eval(), example, dynamic_shapes=(sizes, sizes)), "minilm.pt2")
