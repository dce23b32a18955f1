"""Runs linear layers together where they read one input, and PEFT's LoRA within their products."""
