"""The `spmd` command. Heavy imports wait until a command runs."""
