"""What an upgrade breaks, from headers; and whether a binary will load, from its tables."""
