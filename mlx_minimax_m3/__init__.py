"""Run MiniMax-M3 and M3.1-Flash with MLX."""
