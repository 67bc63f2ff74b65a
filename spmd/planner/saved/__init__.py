"""Plans as JSON files: a graph with a layout for every value, from which the program is made again."""
