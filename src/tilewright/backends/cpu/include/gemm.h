// The GEMM, for any sizes and strides. It is built once for each combination of types, as a library of its
// own, so that a program's build does not pay for it.
#pragma once
#include <utility>

#include "rows.h"

namespace tw {

// The micro-kernel's ROWS x VECTORS accumulators stay in registers, beside one row of b and one element of a.
#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, VECTORS = 4;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32, VECTORS = 2;
#elif defined(__aarch64__)
constexpr int VECTOR_BYTES = 16, VECTORS = 4;
#else
constexpr int VECTOR_BYTES = 16, VECTORS = 2;
#endif
constexpr int ROWS = 6;
template <class T> constexpr int LANES = VECTOR_BYTES / sizeof(T);
template <class T> using Register = Vector<T, LANES<T>>;

template <class T> struct Matrix {
  T* data;
  i64 row_stride, column_stride;
  T& operator()(i64 row, i64 column) const { return data[row * row_stride + column * column_stride]; }
  Matrix from(i64 row, i64 column) const { return {&(*this)(row, column), row_stride, column_stride}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

template <class To, class From> void copy_matrix(Matrix<To> to, Matrix<From> from, int rows, int columns) {
  for (int i = 0; i < rows; ++i) {
    if (to.column_stride == 1 && from.column_stride == 1) copy_row(&to(i, 0), &from(i, 0), columns);
    else for (int j = 0; j < columns; ++j) to(i, j) = convert<To>(from(i, j));
  }
}

// The matrix with elements of type Sum: itself, or a copy in `workspace` that keeps its order.
template <class Sum, class T> Matrix<Sum> widened(Matrix<T> matrix, int rows, int columns, Sum* workspace) {
  if constexpr (__is_same(Sum, T)) return matrix;
  else if (matrix.row_stride < matrix.column_stride)
    return widened(matrix.transposed(), columns, rows, workspace).transposed();
  else return copy_matrix<Sum>({workspace, columns, 1}, matrix, rows, columns), Matrix<Sum>{workspace, columns, 1};
}

#define TW_UNROLLED _Pragma("GCC unroll 16")

// Of the interleaving of a and b, the half that starts at their lane FIRST.
template <int FIRST, class Row, int... LANE> TW_INLINE Row zip(Row a, Row b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FIRST + LANE / 2 + LANE % 2 * int(sizeof...(LANE)))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(FIRST + LANE / 2 + LANE % 2 * int(sizeof...(LANE)))...});
#endif
}

// Copies a square, a vector wide, whose columns are consecutive to where its rows are. Each round is a perfect shuffle.
template <class T> TW_INLINE void transpose_square(Matrix<T> to, Matrix<T> from) {
  constexpr int SIDE = LANES<T>, HALF = SIDE / 2;
  constexpr std::make_integer_sequence<int, SIDE> lanes;
  Register<T> rows[SIDE], next[SIDE];
  TW_UNROLLED for (int j = 0; j < SIDE; ++j) rows[j] = *(Register<T>*)&from(0, j);
  TW_UNROLLED for (int round = 0; round < __builtin_ctz(SIDE); ++round) {
    TW_UNROLLED for (int j = 0; j < HALF; ++j) {
      next[2 * j] = zip<0>(rows[j], rows[j + HALF], lanes);
      next[2 * j + 1] = zip<HALF>(rows[j], rows[j + HALF], lanes);
    }
    TW_UNROLLED for (int j = 0; j < SIDE; ++j) rows[j] = next[j];
  }
  TW_UNROLLED for (int i = 0; i < SIDE; ++i) *(Register<T>*)&to(i, 0) = rows[i];
}

// Packs `columns` of b into a dense panel that is WIDTH wide and padded with zeros.
template <int WIDTH, class T> void pack(T* panel, Matrix<T> b, int k_extent, int columns) {
  int k = 0;
  if (columns == WIDTH && b.column_stride == 1) {
    for (; k < k_extent; ++k) __builtin_memcpy(panel + k * WIDTH, &b(k, 0), WIDTH * sizeof(T));
  } else if (columns == WIDTH && b.row_stride == 1) {
    for (; k + LANES<T> <= k_extent; k += LANES<T>)
      for (int j = 0; j < WIDTH; j += LANES<T>) transpose_square<T>({panel + k * WIDTH + j, WIDTH, 1}, b.from(k, j));
  }
  for (; k < k_extent; ++k)
    for (int j = 0; j < WIDTH; ++j) panel[k * WIDTH + j] = j < columns ? b(k, j) : T(0);
}

// The micro-kernel: HEIGHT rows of a, times a packed panel that is COUNT vectors wide.
template <int HEIGHT, int COUNT, class T>
TW_INLINE void multiply_rows(Matrix<T> c, Matrix<T> a, const T* panel, int k_extent, bool accumulate) {
  Register<T> sums[HEIGHT][COUNT] = {};
  const Register<T>* b = (const Register<T>*)panel;
  for (int k = 0; k < k_extent; ++k, b += COUNT) {
    TW_UNROLLED for (int i = 0; i < HEIGHT; ++i) {
      TW_UNROLLED for (int j = 0; j < COUNT; ++j) sums[i][j] += a(i, k) * b[j];
    }
  }
  TW_UNROLLED for (int i = 0; i < HEIGHT; ++i) {
    Register<T>* row = (Register<T>*)&c(i, 0);
    TW_UNROLLED for (int j = 0; j < COUNT; ++j) row[j] = accumulate ? row[j] + sums[i][j] : sums[i][j];
  }
}

// Takes the columns COUNT vectors at a time, and what is left in narrower panels. c has room for whole vectors.
template <int COUNT, class T>
void multiply_panels(int m, int n, int k_extent, Matrix<T> c, Matrix<T> a, Matrix<T> b, bool accumulate, T* panel) {
  constexpr int WIDTH = COUNT * LANES<T>;
  int j = 0;
  for (; n - j > WIDTH - LANES<T>; j += WIDTH) {
    pack<WIDTH>(panel, b.from(0, j), k_extent, min(n - j, WIDTH));
    int i = 0;
    // Eight rows are faster as 4 + 4 than as 6 + 2, which has too few accumulators to hide the latency of an addition.
    for (; m - i >= ROWS && m - i != 8; i += ROWS)
      multiply_rows<ROWS, COUNT>(c.from(i, j), a.from(i, 0), panel, k_extent, accumulate);
    for (; m - i >= 4; i += 4) multiply_rows<4, COUNT>(c.from(i, j), a.from(i, 0), panel, k_extent, accumulate);
    for (; i < m; ++i) multiply_rows<1, COUNT>(c.from(i, j), a.from(i, 0), panel, k_extent, accumulate);
  }
  if constexpr (COUNT > 1)
    if (j < n) multiply_panels<COUNT / 2>(m, n - j, k_extent, c.from(0, j), a, b.from(0, j), accumulate, panel);
}

// c = a @ b + (accumulate ? c : 0), summed in Sum and rounded once. `overlaps` says that c may be part of a or b.
// `workspace` is aligned to 64 bytes, and holds k * 64 + m * (n + 16) + m * k + k * n elements.
template <class Sum, class A, class B, class C>
void multiply(int m, int n, int k, Matrix<A> a, Matrix<B> b, Matrix<C> c, bool accumulate, bool overlaps,
              Sum* workspace) {
  const int padded = (n + LANES<Sum> - 1) / LANES<Sum> * LANES<Sum>;
  Sum *panel = workspace, *c_copy = panel + i64(k) * 64;
  Sum *a_copy = c_copy + i64(m) * padded, *b_copy = a_copy + i64(m) * k;
  const bool in_place = __is_same(Sum, C) && c.column_stride == 1 && n == padded && !overlaps;
  const Matrix<Sum> sums = in_place ? Matrix<Sum>{(Sum*)c.data, c.row_stride, 1} : Matrix<Sum>{c_copy, padded, 1};
  if (!in_place && accumulate) {
    if (n != padded) __builtin_memset(c_copy, 0, sizeof(Sum) * m * padded);
    copy_matrix(sums, c, m, n);
  }
  multiply_panels<VECTORS>(m, n, k, sums, widened(a, m, k, a_copy), widened(b, k, n, b_copy), accumulate, panel);
  if (!in_place) copy_matrix(c, sums, m, n);
}

}  // namespace tw

// Defines the library's one function, which is a `tw::Gemm`.
#define TW_GEMM(Sum, A, B, C)                                                                                    \
  extern "C" void multiply(int m, int n, int k, A* a, i64 a_row_stride, i64 a_column_stride,                     \
                           B* b, i64 b_row_stride, i64 b_column_stride,                                          \
                           C* c, i64 c_row_stride, i64 c_column_stride,                                          \
                           bool accumulate, bool overlaps, Sum* workspace) {                                     \
    tw::multiply<Sum, A, B, C>(m, n, k, {a, a_row_stride, a_column_stride}, {b, b_row_stride, b_column_stride},  \
                               {c, c_row_stride, c_column_stride}, accumulate, overlaps, workspace);             \
  }
