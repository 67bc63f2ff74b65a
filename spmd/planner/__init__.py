"""Chooses layouts, lowers a graph to a `Plan`, and interprets plans on a communicator."""
