"""Where a call runs: the host, a GPU, or a recording that runs nothing."""
