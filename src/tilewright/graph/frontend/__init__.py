"""From Python that calls PyTorch to a graph of ATen operators, with the guards under which the graph holds."""
