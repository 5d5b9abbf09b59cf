"""A strict stand-in for FlashInfer's paged prefill wrapper, written from its source at 0.7.8.

It has the real arguments in the real order, as far as it has any, and the rules of the `fa2`
kernels. It asserts where the real one would raise, wait for the GPU, or silently go wrong.

As in the real one, `run` is a single operation that reads the plan from device memory, and takes
the layer's settings as plain numbers. So a recorded graph freezes the same things.
"""

from itertools import pairwise
from math import ceil

import torch
from torch import Tensor

__version__ = "0.7.8"
CORES = 132  # an H100's
HALF_TYPES = {torch.float16, torch.bfloat16}


def _numbers(tensor):
    return [int(x) for x in tensor]  # `tolist` is disabled while a graph is recorded


@torch.library.custom_op("fake_flashinfer::attend", mutates_args=())
def _attend(
    q: Tensor, cache: Tensor, buffers: list[Tensor], schedule: Tensor, launch: list[int],
    scale: float, causal: bool, window_left: int, cap: float,
) -> Tensor:  # fmt: skip
    starts, page_starts, _, last_lengths = (_numbers(x) for x in buffers)
    planned = _numbers(schedule.view(torch.int32)[: len(launch) + len(starts)])
    assert planned == launch + starts, "the workspace holds the plan of another launch or batch"
    out, group = torch.zeros_like(q), q.shape[1] // cache.shape[3]
    for i, (start, end) in enumerate(pairwise(starts)):
        if start == end:
            continue
        pages = buffers[2][page_starts[i] : page_starts[i + 1]]
        assert pages.min() >= 0
        length = (len(pages) - 1) * cache.shape[2] + last_lengths[i]
        for row, newest in enumerate(range(length - (end - start), length), start):
            oldest = 0 if window_left < 0 else max(0, newest - window_left)
            seen = slice(oldest, newest + 1 if causal else length)
            k, v = cache[pages].transpose(0, 1).flatten(1, 2)[:, seen].repeat_interleave(group, 2)
            scores = torch.einsum("hd,khd->hk", q[row].float(), k.float()) * scale
            scores = (scores / cap).tanh() * cap if cap > 0 else scores
            out[row] = torch.einsum("hk,khd->hd", scores.softmax(-1), v.float())
    return out


_attend.register_fake(lambda q, *_: torch.empty_like(q))  # for the pretend GPU


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(
        self, float_workspace_buffer, kv_layout="NHD", use_cuda_graph=False, qo_indptr_buf=None,
        paged_kv_indptr_buf=None, paged_kv_indices_buf=None, paged_kv_last_page_len_buf=None, *,
        backend="auto", max_total_num_rows=None,
    ):  # fmt: skip
        assert kv_layout == "NHD" and backend == "fa2", "the stand-in knows no other rules"
        assert use_cuda_graph or max_total_num_rows is None
        self.device, self.graphed = float_workspace_buffer.device, use_cuda_graph
        self.most_rows, self.launch = max_total_num_rows, None
        self.buffers = [
            qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf
        ]  # fmt: skip
        if use_cuda_graph:
            assert all(x.device == self.device and x.dtype == torch.int32 for x in self.buffers)
            assert all(x.ndim == 1 and x.is_contiguous() for x in self.buffers)
            chunks = len(paged_kv_last_page_len_buf)
            assert len(qo_indptr_buf) == len(paged_kv_indptr_buf) == chunks + 1
        schedule = torch.empty(8 << 20, dtype=torch.uint8, device=self.device)
        self.reset_workspace_buffer(float_workspace_buffer, schedule)

    def reset_workspace_buffer(self, float_workspace_buffer, int_workspace_buffer):
        for buffer in (float_workspace_buffer, int_workspace_buffer):
            assert buffer.device == self.device and buffer.data_ptr() % 16 == 0
        self.scratch = float_workspace_buffer
        self.schedule = int_workspace_buffer[: len(int_workspace_buffer) // 4 * 4]

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads,
        num_kv_heads, head_dim_qk, page_size, *, causal=False, sm_scale=None, window_left=-1,
        logits_soft_cap=None, q_data_type=torch.float16, disable_split_kv=False,
    ):  # fmt: skip
        given = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        on_host = qo_indptr, paged_kv_indptr, paged_kv_last_page_len
        assert all(x.dtype == torch.int32 and x.ndim == 1 for x in given)
        assert all(x.is_cpu for x in on_host), "it would wait for the GPU, to read these"
        assert paged_kv_indices.device == self.device, "it may copy these with a wait"
        assert q_data_type in HALF_TYPES and head_dim_qk in (64, 128, 256)
        assert num_qo_heads % num_kv_heads == 0 and type(window_left) is int

        starts, page_starts, last_lengths = (x.tolist() for x in on_host)
        assert starts[0] == page_starts[0] == 0 and page_starts[-1] <= len(paged_kv_indices)
        sizes, counts = ([b - a for a, b in pairwise(x)] for x in (starts, page_starts))
        for size, count, last in zip(sizes, counts, last_lengths, strict=True):
            assert count >= 0 and 1 <= last <= page_size
            assert 0 <= size <= max(0, (count - 1) * page_size + last), "more queries than keys"

        sent = [x if x is given[2] else x.to(self.device, non_blocking=True) for x in given]
        if self.graphed:
            self.most_rows = self.most_rows or starts[-1]
            assert starts[-1] <= self.most_rows and len(starts) == len(self.buffers[0])
            assert len(paged_kv_indices) <= len(self.buffers[2])
            for buffer, values in zip(self.buffers, sent, strict=True):
                buffer[: len(values)] = values
        else:
            self.buffers = sent

        self.heads, self.dtype = (num_qo_heads, num_kv_heads, head_dim_qk), q_data_type
        self.rows, self.page_size = starts[-1], page_size
        self.launch = self._launch(sizes, may_split=not disable_split_kv)
        scale = head_dim_qk**-0.5 if sm_scale is None else sm_scale
        self.settings = scale, causal, window_left, logits_soft_cap or 0.0
        if self.device.type != "meta":
            planned = torch.tensor(self.launch + starts, dtype=torch.int32)
            self.schedule.view(torch.int32)[: len(planned)] = planned

    def _launch(self, sizes, may_split):
        """The tile, the grid and whether keys are split. Both workspaces must be large enough."""
        heads, kv_heads, head_size = self.heads
        group, chunks, enough = heads // kv_heads, len(sizes), 2 * CORES // kv_heads
        rows = self.most_rows if self.graphed else sum(sizes)
        assert rows >= chunks or not self.graphed, "an unsigned difference would wrap around"
        typical = (rows - chunks + 1) * group if self.graphed else rows * group // chunks
        tile = 128 if typical > 64 and head_size < 256 else 64 if typical > 16 else 16
        if self.graphed:
            grid, splits = max(enough, ceil(rows * group / tile) + chunks - 1), may_split
        else:  # it is taken to split as far as it ever would
            tiles = sum(ceil(size * group / tile) for size in sizes)
            splits = may_split and tiles < enough
            grid = enough if splits else tiles
        partial_results = splits * heads * ceil(grid * tile / group)
        assert 4 * (head_size + 1) * partial_results <= self.scratch.nbytes, "float workspace"
        assert 13 * grid + 4 * (chunks + splits * rows) + 144 <= len(self.schedule), "int workspace"
        return [tile, grid, int(splits)]

    def run(self, q, paged_kv_cache):
        assert self.launch, "it has not been planned"
        heads, kv_heads, head_size = self.heads
        assert q.shape == (self.rows, heads, head_size), "the queries are not the planned ones"
        assert paged_kv_cache.shape[1:] == (2, self.page_size, kv_heads, head_size)
        for x in (q, paged_kv_cache):
            assert x.dtype == self.dtype and x.device == self.device
            assert x.stride(-1) == 1 and all(step % 8 == 0 for step in x.stride()[:-1])
        return _attend(q, paged_kv_cache, self.buffers, self.schedule, self.launch, *self.settings)
