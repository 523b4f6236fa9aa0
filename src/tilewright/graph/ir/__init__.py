"""The graph IR: its nodes, how to build them, and how to print and verify them."""
