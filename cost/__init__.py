"""What a graph would cost on a machine: formulas for ops, hardware profiles, memory, tables and traces."""
