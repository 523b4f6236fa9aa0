"""Mixtures of experts: routing on the device, and GEMMs in which each row takes the weight of its own expert."""
