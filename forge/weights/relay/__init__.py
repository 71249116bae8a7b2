"""A host's relay: it holds versions in shared memory for the host's ranks, and serves other hosts."""
