"""How fast a model can decode, if reading memory is all that takes time."""


def tokens_per_second(
    *,
    bandwidth: float,  # bytes that the machine reads from memory in a second
    parameters: int,
    bytes_per_number: int,  # of a weight, and of each number in the KV cache
    layers: int,
    kv_heads: int,
    head_size: int,
    requests: int,  # that decode together
    context: int,  # tokens whose KV each of them reads
) -> float:
    """The tokens that all the requests together gain in a second."""
    weight_bytes = parameters * bytes_per_number
    kv_bytes_per_token = 2 * layers * kv_heads * head_size * bytes_per_number
    bytes_per_step = weight_bytes + requests * context * kv_bytes_per_token
    return requests * bandwidth / bytes_per_step
