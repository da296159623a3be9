"""transformers: its loading, its mixtures of experts, and its decoding loop."""
