"""HTTP: each protocol is a translation to an `Ask` and from deltas, around one shared core."""
