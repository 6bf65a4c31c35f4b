"""Graph to graph. A pass is a function of one graph and a `Context`, and runs once for each distinct block."""
