"""FlashAttention. The folder is not `attention`, because that is the library's function."""
