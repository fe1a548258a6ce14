"""What `m3 bench` measures: this engine and its peers, on a checkpoint or on random weights."""
