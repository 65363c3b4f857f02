"""Nodes, their stable IDs, and the type rule and kernel of every operator. No I/O."""
