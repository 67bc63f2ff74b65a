"""A plan on MPI: the transport, starting `mpirun`, and ending the job when a rank fails."""
