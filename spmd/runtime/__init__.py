"""Running a `Program`: one executor, which is handed a `Backend` and a `Communicator`."""
