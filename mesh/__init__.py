"""Where data lives: meshes, layouts, each rank's block, and the way from one layout to another."""
