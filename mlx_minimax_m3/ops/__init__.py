"""Each hot operation: its MLX reference, its kernel, and one place that chooses."""
