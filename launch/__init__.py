"""A plan on MPI: the communicator, starting `mpirun`, and ending the job when a rank fails."""
