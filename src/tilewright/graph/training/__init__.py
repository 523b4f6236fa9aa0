"""Training: from AOTAutograd's joint graph to a forward and a backward that run on our kernels."""
