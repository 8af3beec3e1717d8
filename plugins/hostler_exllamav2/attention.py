"""Causal attention over a paged cache in plain torch, called as flash_attn_with_kvcache is."""

import torch
from torch import Tensor


def paged_attention(
    *,
    q: Tensor,  # [batch, new tokens, heads, size]
    k: Tensor | None,  # the new tokens' keys, unless they are in the cache and counted already
    v: Tensor | None,
    k_cache: Tensor,  # [pages, tokens in a page, KV heads, size]
    v_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor,
    causal: bool,
    softmax_scale: float,
    window_size: tuple[int, int] | None = None,
    softcap: float = 0,
) -> Tensor:
    new, page_tokens = q.shape[1], k_cache.shape[1]
    keys, values = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
    output = torch.empty_like(q)
    for row, cached in enumerate(cache_seqlens.tolist()):
        positions = torch.arange(cached + (0 if k is None else new), device=q.device)
        cells = (
            block_table[row].long()[positions // page_tokens] * page_tokens
            + positions % page_tokens
        )
        if k is not None and v is not None:
            keys[cells[-new:]], values[cells[-new:]] = k[row], v[row]
        # [KV heads, the query heads that share each, new tokens, all tokens]
        queries = q[row].reshape(new, keys.shape[1], -1, q.shape[3]).permute(1, 2, 0, 3).float()
        scores = queries @ keys[cells].permute(1, 2, 0)[:, None].float() * softmax_scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        distance = positions[-new:, None] - positions
        if causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if window_size:
            scores.masked_fill_(distance >= window_size[0], -torch.inf)
        mixed = scores.softmax(-1) @ values[cells].transpose(0, 1)[:, None].float()
        output[row] = mixed.permute(2, 0, 1, 3).flatten(1, 2)
    return output
