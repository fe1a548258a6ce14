"""Messages to tokens, and tokens to events. Needs no MLX."""
