"""GEMM: dense, grouped, skinny (GEMV) and dequantising. Convolution is an implicit GEMM."""
