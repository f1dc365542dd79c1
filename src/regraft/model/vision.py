"""Pixtral's vision tower and Llava's adapter: images in, embeddings for their placeholder tokens out."""

from collections import OrderedDict
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from regraft.mixers.span import Span
from regraft.model.blocks import BlockSequence, build_norm
from regraft.surgery import vision as specs


class PatchEmbeddings(nn.Module):
    def __init__(self, spec: specs.VisionEncoder) -> None:
        super().__init__()
        patch = (spec.embeddings.patch_height, spec.embeddings.patch_width)
        self.patch_embeddings = nn.Conv2d(spec.embeddings.input_channels, spec.hidden_size, patch, patch, bias=False)
        self.normalization = build_norm(spec.embeddings.normalization, spec.hidden_size)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the patches [P, Dv] of an image [C, H, W] in reading order, and each one's row and column [P, 2]."""
        grid = self.patch_embeddings(image.to(self.patch_embeddings.weight.dtype))
        places = torch.cartesian_prod(*(torch.arange(side, device=grid.device) for side in grid.shape[1:]))
        return self.normalization(grid.flatten(1).T), places


class VisionEncoder(nn.Module):
    def __init__(self, spec: specs.VisionEncoder, text_size: int) -> None:
        super().__init__()
        self.embeddings = PatchEmbeddings(spec)
        self.encoder = BlockSequence(spec.encoder.layers, spec.hidden_size)
        self.adapter = nn.Sequential(
            OrderedDict(
                linear_1=nn.Linear(spec.hidden_size, spec.adapter.intermediate_size, spec.adapter.add_linear_biases),
                activation=ACT2FN[spec.adapter.activation],
                linear_2=nn.Linear(spec.adapter.intermediate_size, text_size, spec.adapter.add_linear_biases),
            )
        )
        self._across_images = [getattr(layer.mixer, "cross_document_attention", False) for layer in spec.encoder.layers]

    def forward(self, pixel_values: Tensor, image_sizes: Tensor | None) -> Tensor:
        """Images [N, C, H, W], each cropped to its size [N, 2] → all their patches in order, [ΣP, D]."""
        sizes = [pixel_values.shape[2:]] * len(pixel_values) if image_sizes is None else image_sizes
        images = [
            self.embeddings(image[:, :rows, :columns])
            for image, (rows, columns) in zip(pixel_values, sizes, strict=True)
        ]
        hidden, places = (torch.cat(parts)[None] for parts in zip(*images, strict=True))
        together = Span(places)
        apart = replace(together, starts=(places == 0).all(dim=-1))
        for block, across_images in zip(self.encoder.blocks, self._across_images, strict=True):
            hidden = block(hidden, together if across_images else apart)
        return self.adapter(hidden[0])
