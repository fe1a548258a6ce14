"""Supervised and GRPO fine-tuning."""
