"""Bytes on disk: formats, loading, conversion and memory plans."""
