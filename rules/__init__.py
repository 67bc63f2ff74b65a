"""What ops mean: one declaration each, and the engine that derives shapes and strategies from it."""
