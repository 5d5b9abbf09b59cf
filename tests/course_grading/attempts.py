"""What learners might write: a right answer to each exercise, and typical mistakes in it.

The answers follow the pages and not the engine. They differ from our source wherever a page leaves
a choice, so they show that a grader insists on no more than its page says.
"""

from textwrap import dedent
from typing import NamedTuple

from course.exercises import find_exercise
from course.source import with_bodies

ANSWERS = {
    "Norm.__call__": """
        y = x.float()
        if self.bias is not None:
            y = y - y.mean(-1, keepdim=True)
        y = y / ((y * y).mean(-1, keepdim=True) + self.eps).sqrt() * self.weight
        y = (y if self.bias is None else y + self.bias).to(x.dtype)
        return y if residual is None else residual + y
    """,
    "_rotate": """
        pairs = cos_sin.shape[2]
        turn = torch.complex(cos_sin[:, 0, None], cos_sin[:, 1, None])
        turned = torch.complex(x[..., :pairs].float(), x[..., pairs : 2 * pairs].float()) * turn
        return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1).to(x.dtype)
    """,
    "Mlp.__call__": """
        y = self.down(self.gate_up(x))
        y = y if self.post_norm is None else self.post_norm(y)
        return y if residual is None else y + residual
    """,
    "Layer.forward": """
        normed = x if self.attention_norm is None else self.attention_norm(x)
        x = self.attention(normed, batch, cos_sin, cache, x)
        return x + self.mlp(x if self.mlp_norm is None else self.mlp_norm(x))
    """,
    "_store": """
        for token, address in enumerate(slot_mapping.tolist()):
            block, offset = divmod(address, cache.shape[2])
            cache[block, :, offset] = kv[token]
    """,
    "PagedAttention.attend": """
        results = []
        for i, length in enumerate(context.lengths.tolist()):
            q = queries[context.starts[i] : context.starts[i + 1]].float()
            query_slots = torch.arange(length - len(q), length)
            slots = self._slots_to_read(torch.arange(length), length - len(q))
            blocks = context.tables[i][slots // cache.shape[2]]
            kv = cache[blocks, :, slots % cache.shape[2]].float()
            kv = kv.repeat_interleave(self.spec.heads // self.spec.kv_heads, 2)
            scores = (q * self.spec.scale).transpose(0, 1) @ kv[:, 0].permute(1, 2, 0)
            scores = scores.unflatten(0, (self.spec.kv_heads, -1))
            scores = adjust_scores(scores, self.spec, self.slopes, query_slots, slots)
            attended = self._softmax(scores).flatten(0, 1) @ kv[:, 1].transpose(0, 1)
            results.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(results).to(queries.dtype)
    """,
    "BlockPool.take": """
        self.num_free -= 1
        if len(self.blocks) < self.size:
            self.blocks.append(Block(refs=1))
            return len(self.blocks) - 1
        if self._blank:
            block_id = self._blank.pop(0)
        else:
            block_id = self._order.evict()
            self.evicted.append(block_id)
            for hook in self.hooks:
                hook.on_evict(block_id)
            self._uncache(self.blocks[block_id])
        self.blocks[block_id] = Block(refs=1)
        return block_id
    """,
    "BlockPool.share": """
        self.blocks[block_id].refs += 1
        self.blocks[block_id].hits += 1
        if self.blocks[block_id].refs == 1:
            self.num_free -= 1
            self._order.remove(block_id)
    """,
    "BlockPool.release": """
        block = self.blocks[block_id]
        block.refs -= 1
        if block.refs:
            return
        self.num_free += 1
        if block.key and block.written:
            self._order.add(CachedBlock(id=block_id, hits=block.hits, depth=block.depth))
        else:
            self._uncache(block)
            self._blank.append(block_id)
    """,
    "BlockManager.prefix_hash": """
        import hashlib
        for missing in range(len(request.block_hashes), depth + 1):
            before = request.block_hashes[-1] if missing else request.cache_salt
            text = repr((before, self._block_tokens(request, missing)))
            request.block_hashes.append(hashlib.sha256(text.encode()).digest())
        return request.block_hashes[depth]
    """,
    "BlockManager.release": """
        for block in live_blocks(request.tables)[::-1]:
            self.pool.release(block)
        request.tables = ()
        request.held_blocks = request.scheduled = request.computed = 0
    """,
    "BlockPool.find": """
        if key in self.index and self.blocks[self.index[key]].tokens == tokens:
            return self.index[key]
        return NULL_BLOCK
    """,
    "LeastRecentlyUsed.add": """
        self._queue[block.id] = block
        self._queue.move_to_end(block.id, last=False)
    """,
    "LeastRecentlyUsed.remove": "self._queue.pop(block_id)",
    "LeastRecentlyUsed.evict": "return self._queue.popitem()[1].id",
    "Scheduler._spend_budget": """
        chunks = []
        before = self.stats.preemptions
        def left():
            return self.token_budget - sum(chunk.size for chunk in chunks if chunk)
        for request in list(self.running.values()):
            if left():
                chunks.append(self._continue(request, left()))
        while self.waiting and left() and self.stats.preemptions == before:
            if not (request := self._admit(left())):
                break
            chunks.append(self._schedule_chunk(request, left()))
        return [chunk for chunk in chunks if chunk]
    """,
    "Scheduler._schedule_chunk": """
        size = min(request.num_unscheduled_tokens, budget, self.blocks.room(request))
        for hook in self.hooks:
            size, _ = hook.shorten(request, size, "")
        if not size:
            return None
        start = request.scheduled
        specs = request.sample_specs_after(start + size)
        request.num_in_flight += len(specs)
        self._take_blocks(request, size)
        ids = tuple(request.tokens[start : start + size])
        scoring = request.scoring_within(start, start + size)
        return Chunk(request.id, start, size, ids, request.tables, specs, scoring)
    """,
    "Scheduler._make_room": """
        while request.id in self.running and not self.blocks.room(request):
            victim = list(self.running.values())[-1]
            victim.preemptions += 1
            self.stats.preemptions += 1
            self._requeue(victim)
    """,
    "Scheduler._requeue": """
        self._release(request)
        request.num_in_flight = 0
        del self.running[request.id]
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
    """,
    "ReferenceBackend.sample": """
        scores = logits / settings.temperature.clamp(min=1e-6)[:, None]
        p = scores.softmax(-1)
        scores[p < settings.min_p[:, None] * p.amax(-1, keepdim=True)] = -math.inf
        p = scores.softmax(-1)
        top_p = settings.top_p[:, None]
        for token in range(logits.shape[1]):
            likelier = (p * (p > p[:, token, None])).sum(-1, keepdim=True)
            scores[:, token, None][(likelier >= top_p) & (top_p < 1)] = -math.inf
        drawn = (scores + gumbel_noise(settings.keys, logits.shape[1]).float()).argmax(-1)
        tokens = torch.where(settings.temperature == 0, logits.argmax(-1), drawn)
        return tokens.masked_fill(~logits.amax(-1).isfinite(), NO_TOKEN)
    """,
    "_verified": """
        count = 1
        for draft, sample in zip(drafts, samples):
            if draft != sample:
                break
            count += 1
        return samples[:count]
    """,
    "Scheduler._with_drafts": """
        request = self.running[chunk.request_id]
        drafts = (drafts or [])[: self.blocks.room(request)]
        for n, draft in enumerate(drafts, 1):
            self._take_blocks(request, 1)
            spec = request.sample_spec_at(len(request.tokens) + n, drafts[:n])
            chunk = chunk._replace(size=n + 1, num_drafts=n, tables=request.tables)
            chunk = chunk._replace(token_ids=(*chunk.token_ids, draft))
            chunk = chunk._replace(sample_specs=(*chunk.sample_specs, spec))
        return chunk
    """,
    "BlockManager.rewind": """
        keep = self.layout.blocks_for(request.computed)
        for block in live_blocks(tuple(table[keep:] for table in request.tables))[::-1]:
            self.pool.release(block)
            request.held_blocks -= 1
        request.tables = tuple(table[:keep] for table in request.tables)
        request.scheduled = request.computed
    """,
    "_key_addresses": """
        starts = cache + block.to(tl.int64) * BLOCK_STRIDE
        starts += (slot % BLOCK_SIZE) * HEADS * SIZE + head * SIZE
        return starts[:, None] + tl.arange(0, DIMS)[None, :]
    """,
    "_add_turn": """
        scores = scores * (SCALE * LOG2_E)
        top = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - top[:, None])
        decay = tl.exp2(peak - top)
        weighted = weighted * decay[:, None] + tl.dot(weights, v, input_precision="ieee")
        return top, total * decay + tl.sum(weights, 1), weighted
    """,
    "_merge": """
        rows = first * ROWS + tl.arange(0, ROWS)
        top = tl.full([ROWS], -1e30, tl.float32)
        for split in range(splits):
            top = tl.maximum(top, tl.load(log_sums + rows + split * ROWS))
        total = tl.zeros([ROWS], tl.float32)
        merged = tl.zeros([ROWS, DIMS], tl.float32)
        for split in range(splits):
            at = rows + split * ROWS
            weight = tl.exp2(tl.load(log_sums + at) - top)
            total += weight
            merged += weight[:, None] * tl.load(parts + at[:, None] * DIMS + tl.arange(0, DIMS))
        return merged / total[:, None]
    """,
    "_copy_in": """
        spare = {"slot_mapping": NO_SLOT, "starts": len(batch.token_ids)}
        for name in "token_ids positions slot_mapping starts lengths drafts tables".split():
            values = getattr(batch, name)
            getattr(static, name).fill_(spare.get(name, 0))
            getattr(static, name)[tuple(map(slice, values.shape))] = values
    """,
    "HeadGraphs.__call__": """
        rows = len(hidden)
        if rows > max(self._buckets):
            return None
        self._hidden[:rows] = hidden
        for buffer, name in zip(self._settings, "temperature top_p min_p top_k keys".split()):
            buffer[:rows].copy_(getattr(settings, name))
        self._graphs[min(size for size in self._buckets if size >= rows)].replay()
        return self._logits[:rows], self._tokens[:rows].clone()
    """,
    "H2O.observe": """
        totals = view.attention().mean(1).sum(1)
        if "totals" in view.state:
            totals[:, : view.first_slot] += view.state["totals"]
        view.state["totals"] = totals
    """,
    "H2O.score": """
        scores = view.state["totals"].clone()
        recent = self.budget // 2 if self.recent is None else self.recent
        scores[:, view.length - recent :] = 1e9
        return scores
    """,
    "H2O.after_eviction": """
        rows = zip(view.state["totals"], view.kept)
        view.state["totals"] = torch.stack([totals[kept] for totals, kept in rows])
    """,
    "tokens_per_second": """
        numbers = parameters + requests * context * layers * kv_heads * head_size * 2
        seconds = numbers * bytes_per_number / bandwidth
        return requests / seconds
    """,
}


class Mistake(NamedTuple):
    exercise: str
    name: str
    right: str  # occurs once in the exercise's answers
    wrong: str
    report: tuple[str, ...]  # what the grader must say, in this order


def mistake(exercise, name, right, wrong, *report):
    return Mistake(exercise, name, right, wrong, report)


# fmt: off
MISTAKES = [
    mistake("layer", "eps outside the root", " + self.eps).sqrt()", ").sqrt().add(self.eps)",
            "at step 1", "the norm's result", "token 0, feature 0", "eps under the root"),
    mistake("layer", "RoPE turns backwards", "* turn", "* turn.conj()",
            "pairs=1", "the rotated heads"),
    mistake("layer", "the norm as the residual", "cache, x)", "cache, normed)",
            "what the MLP is given", "not its norm"),
    mistake("paged-attention", "queries start at slot 0", "arange(length - len(q), length)",
            "arange(len(q))", "positions 1..1", "at step 4", "attention's result", "last slots"),
    mistake("paged-attention", "KV heads take turns",
            "kv.repeat_interleave(self.spec.heads // self.spec.kv_heads, 2)",
            "kv.repeat(1, 1, self.spec.heads // self.spec.kv_heads, 1)",
            "heads=4, kv_heads=2", "attention's result", "neighbours share"),
    mistake("block-pool", "a shared block stays free", "    self.num_free -= 1\n    self._order",
            "    self._order", "A pool of 1 block.", "2. release(", "3. share(", "at step 3",
            "the number of free blocks", "yours: 1", "ours:  0"),
    mistake("block-pool", "an unwritten block stays cached", " and block.written", "",
            "not yet written", "at step 2", "the prefix cache can find"),
    mistake("prefix-cache", "a hash is not chained", "request.block_hashes[-1] if missing else ",
            "", "at step 1", "is also the hash of", "covers the hash before it"),
    mistake("prefix-cache", "the first block is released first", "[::-1]", "",
            "the prefixes that stay in the cache", "last block first"),
    mistake("prefix-cache", "the newest hash is returned", "block_hashes[depth]",
            "block_hashes[-1]", "prefix_hash(0)", "the depth that was asked for"),
    mistake("prefix-cache", "evict returns a pair", "popitem()[1].id", "popitem()",
            "what evict returns", "only its id"),
    mistake("chunked-prefill", "each request gets the whole budget",
            "self._schedule_chunk(request, left())",
            "self._schedule_chunk(request, self.token_budget)",
            "the positions that the step computes", "the budget that is left"),
    mistake("chunked-prefill", "every chunk samples", "request.sample_specs_after(start + size)",
            "(request.sample_spec_at(start + size),)", "a budget of 1 token.",
            "A arrives with 2 tokens", "at step 2", "A's chunk samples", "ours:  none"),
    mistake("chunked-prefill", "free blocks are ignored", ", self.blocks.room(request))", ")",
            "Your code raised", "in _schedule_chunk"),
    mistake("preemption", "the oldest is the victim", "values())[-1]", "values())[0]",
            "the running requests", "yours: B", "ours:  A", "newest"),
    mistake("preemption", "the victim goes to the back", "last=False", "last=True",
            "the waiting requests, in order", "front of the queue"),
    mistake("preemption", "one victim is thought enough", "while request.id", "if request.id",
            "the running requests", "While not one more token fits"),
    mistake("sampler", "top-p drops the token that crosses it", "p > p[:", "p >= p[:",
            "ever drawn", "top_p=0.6", "crosses the line"),
    mistake("sampler", "the temperature multiplies", "logits / settings", "logits * settings",
            "temperature=2.0", "draws differ", "Divide the logits"),
    mistake("drafts", "a right draft counts after a wrong one", "break", "continue",
            "wrong, right.", "each request's output", "none counts after"),
    mistake("drafts", "a partly filled block is freed", "self.layout.blocks_for(request.computed)",
            "request.computed // self.block_size", "the length of each block table", "partly"),
    mistake("drafts", "a window's placeholders are cut too", "table[:keep]",
            "tuple(live_blocks((table[:keep],)))", "for a window", "NULL_BLOCK before that block"),
    mistake("drafts", "a penalty sees later drafts", "drafts[:n]", "drafts",
            "with a penalty", "the output that the penalty counts"),
    mistake("triton-kernel", "the old sum does not decay", "weighted * decay[:, None]", "weighted",
            "at step 2", "weighted / total", "must decay"),
    mistake("triton-kernel", "addresses have 32 bits", ".to(tl.int64)", "",
            "the addresses", "overflows 32 bits"),
    mistake("cuda-graph", "spare rows have a slot", '"slot_mapping": NO_SLOT, ', "",
            "the slots in which the graph stores KV", "NO_SLOT"),
    mistake("cuda-graph", "a buffer is replaced", "self._hidden[:rows] =", "self._hidden =",
            "for 1 row", "at step 1", "the logits", "recorded with"),
    mistake("cuda-graph", "the tokens are a view", ".clone()", "",
            "at step 2", "the tokens that earlier calls returned"),
    mistake("kv-policy", "recent=0 keeps the wrong slots", "view.length - recent", "-recent",
            "recent=0", "the positions that each KV head keeps"),
    mistake("kv-policy", "totals do not follow their tokens", "totals[kept]",
            "totals[: len(kept)]", "after_eviction()", "each KV head keeps", "new slots"),
    mistake("real-model", "each request reads the weights", "parameters + requests * context",
            "requests * parameters + requests * context", "requests=2", "every weight once"),
    mistake("real-model", "values are forgotten", " * 2", "", "context=1", "a key and a value"),
]
# fmt: on


def write_attempt(folder, exercise, right="", wrong=""):
    """Fill the exercise's functions with its answers, with any text replaced. Returns the files."""
    functions = find_exercise(exercise).functions
    bodies = {function: dedent(ANSWERS[function.name]).strip() for function in functions}
    assert not right or "\n".join(bodies.values()).count(right) == 1
    for function, body in bodies.items():
        file = function.file_in(folder)
        source = (file if file.exists() else function.our_file).read_text("utf-8")
        file.parent.mkdir(parents=True, exist_ok=True)
        body = body.replace(right, wrong)
        file.write_text(with_bodies(source, {function.name: body}), "utf-8")
    return [function.file_in(folder) for function in functions]
