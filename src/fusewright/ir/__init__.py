"""The graph: values, nodes, symbolic dimensions, and what an op record is."""
