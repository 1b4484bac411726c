"""Samples packed into one row in which every shared prefix stands once, and the attention that reads such a row.

Each sample adds only the tokens that its predecessor lacks. Those tokens attend along the sample's own path through the
row, so the cost is the sum over samples, and no mask ever spans the row.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from grpo.learner.samples import Sample, shared_length

ATTENTION = "grpo_packed"


@dataclass
class Segment:
    path: Tensor  # where the sample's tokens are in the row
    added: int  # how many of them, at the end, it added


@dataclass
class Block:
    """Segments of similar size, padded to one."""

    queries: Tensor  # [segment, query]: places in the row
    keys: Tensor  # [segment, key]
    distance: Tensor  # [segment, query, key]: how far the key lies behind the query


class Row:
    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        sources: list[int] = []
        previous: list[int] = []
        path: list[int] = []
        self.segments: list[Segment] = []
        for sample in samples:
            inputs = sample.ids[:-1]  # nothing is predicted from the last token
            shared = shared_length(inputs, previous)
            path = [*path[:shared], *range(len(ids), len(ids) + len(inputs) - shared)]
            if shared < len(inputs):
                self.segments.append(Segment(torch.tensor(path), len(inputs) - shared))
            ids += inputs[shared:]
            positions += range(shared, len(inputs))
            sources += [path[position - 1] for position in sample.sampled]
            previous = inputs
        self.device = device
        self.ids, self.positions = torch.tensor([ids], device=device), torch.tensor([positions], device=device)
        self.sources = torch.tensor(sources, device=device)  # the place that predicts each sampled token
        self.windows: dict[int, int | None] = {}  # by layer, as the model asked
        self.kernel = ""  # the attention that read this row

    @cached_property
    def ragged(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """All paths end to end; then where each segment's queries and keys start, and the most of each."""
        queries, keys = [s.added for s in self.segments], [len(s.path) for s in self.segments]
        starts = torch.tensor([[0, *itertools.accumulate(n)] for n in (queries, keys)], dtype=torch.int32)
        query_starts, key_starts = starts.to(self.device)
        paths = torch.cat([segment.path for segment in self.segments]).to(self.device)
        return paths, query_starts, key_starts, max(queries), max(keys)

    @cached_property
    def padded(self) -> tuple[list[Block], Tensor]:
        """The blocks, and where each place of the row is among their queries."""
        by_size = defaultdict(list)
        for segment in self.segments:
            by_size[max(segment.added, 16).bit_length(), len(segment.path).bit_length()].append(segment)
        blocks, order, offset = [], torch.empty(self.ids.shape[1], dtype=torch.long), 0
        for segments in by_size.values():
            keys = pad_sequence([segment.path for segment in segments], batch_first=True)
            at = [torch.arange(len(s.path) - s.added, len(s.path)) for s in segments]
            positions = pad_sequence(at, batch_first=True)  # padding repeats position 0, and is never read back
            for segment in segments:
                order[segment.path[-segment.added :]] = offset + torch.arange(segment.added)
                offset += positions.shape[1]
            distance = positions[:, :, None].int() - torch.arange(keys.shape[1], dtype=torch.int32)
            blocks.append(Block(*(t.to(self.device) for t in (keys.gather(1, positions), keys, distance))))
        return blocks, order.to(self.device)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    row: Row | None = options.get("row")
    if row is None or mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux")):
        # This fails the trial at load. Raising would too, but would leave an FSDP layer gathered.
        return torch.full_like(query[..., : value.shape[-1]], torch.nan).transpose(1, 2).contiguous(), None
    window = options.get("sliding_window")
    row.windows[getattr(module, "layer_idx", -1)] = window
    # Under autocast, rotary embeddings leave queries and keys in float32.
    q, k, v = (t[0].transpose(0, 1).to(value.dtype) for t in (query, key, value))  # [token, head, dim]
    row.kernel, attend = ("flash", _flash) if _has_flash(v) else ("padded", _padded)
    return attend(row, q, k, v, options.get("scaling"), window)[None], None


def _has_flash(value: Tensor) -> bool:
    fits = value.is_cuda and value.dtype == torch.bfloat16 and value.shape[-1] % 8 == 0 and value.shape[-1] <= 256
    return fits and torch.cuda.get_device_capability(value.device) >= (8, 0)


def _flash(row: Row, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    paths, *layout = row.ragged
    # The operator behind varlen_attn, which lacks grouped queries in torch 2.11. Its mask ends at the last key.
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    k, v = k.index_select(0, paths), v.index_select(0, paths)
    return torch.ops.aten._flash_attention_forward(q, k, v, *layout, 0.0, True, False, scale=scale, **sides)[0]


def _padded(row: Row, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    blocks, order = row.padded
    if q.is_cuda:  # its masked kernel has no grouped queries, and the fallback stores every score
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    outputs = []
    for block in blocks:
        visible = block.distance >= 0
        if window is not None:
            visible &= block.distance < window
        inputs = _take(q, block.queries), _take(k, block.keys), _take(v, block.keys)
        output = F.scaled_dot_product_attention(*inputs, visible[:, None], scale=scale, enable_gqa=not q.is_cuda)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, order)


def _take(tensor: Tensor, places: Tensor) -> Tensor:
    """[token, head, dim] to [segment, head, place, dim]."""
    return tensor.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)


AttentionInterface.register(ATTENTION, _attend)
