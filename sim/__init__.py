"""A plan without MPI: virtual ranks in one process."""
