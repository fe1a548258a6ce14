"""HTTP protocols, each a translation to requests and from events."""
