"""generate() through a fused decoder."""
