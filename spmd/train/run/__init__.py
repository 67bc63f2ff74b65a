"""A run of `spmd train`, from its options to its checkpoints."""
