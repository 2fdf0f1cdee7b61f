// CUTLASS's own kernels, with arguments that a test can pass. Each computes C = A B in 128 by 128
// tiles with 128 threads; A and C are row-major, and C is float.
#include <cutlass/gemm/device/gemm.h>
#include <cutlass/gemm/device/gemm_sparse.h>

using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <class Element, class LayoutB>
__device__ void multiply(Element* a, Element* b, float* c, int rows, int columns, int depth) {
  constexpr int step = 32 / sizeof(Element);
  using Kernel = typename cutlass::gemm::device::Gemm<
      Element, RowMajor, Element, LayoutB, float, RowMajor, float, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, GemmShape<128, 128, 2 * step>, GemmShape<64, 64, 2 * step>,
      GemmShape<16, 8, step>, cutlass::epilogue::thread::LinearCombination<float, 4, float, float>,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>::GemmKernel;
  extern __shared__ __align__(16) char shared[];
  const typename Kernel::Params parameters(
      {rows, columns, depth}, {static_cast<int>(gridDim.x), static_cast<int>(gridDim.y), 1},
      {a, RowMajor(depth)}, {b, LayoutB::packed({depth, columns})}, {c, RowMajor(columns)},
      {c, RowMajor(columns)}, {1.0F, 0.0F});
  Kernel()(parameters, *reinterpret_cast<typename Kernel::SharedStorage*>(shared));
}

#define PRODUCT(name, Element, LayoutB)                                                        \
  extern "C" __global__ void name(Element* a, Element* b, float* c, int m, int n, int depth) { \
    multiply<Element, LayoutB>(a, b, c, m, n, depth);                                          \
  }

PRODUCT(float16_columns, cutlass::half_t, ColumnMajor)
PRODUCT(float16_rows, cutlass::half_t, RowMajor)
PRODUCT(bfloat16_columns, cutlass::bfloat16_t, ColumnMajor)
PRODUCT(float32_columns, float, ColumnMajor)
PRODUCT(float32_rows, float, RowMajor)

// A keeps two of every four, with its places in `e`, in CUTLASS's own order. B is column-major.
template <class Element, class Sum>
__device__ void multiply_sparse(Element* a, Element* b, Sum* c, void* e, int m, int n, int depth) {
  constexpr int step = 64 / sizeof(Element);
  using Gemm = cutlass::gemm::device::SparseGemm<
      Element, RowMajor, Element, ColumnMajor, Sum, RowMajor, Sum, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, GemmShape<128, 128, 2 * step>, GemmShape<64, 64, 2 * step>,
      GemmShape<16, 8, step>, cutlass::epilogue::thread::LinearCombination<Sum, 4, Sum, Sum>,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>;
  using Kernel = typename Gemm::GemmKernel;
  extern __shared__ __align__(16) char shared[];
  const typename Kernel::Params parameters(
      {m, n, depth}, {static_cast<int>(gridDim.x), static_cast<int>(gridDim.y), 1},
      {a, RowMajor(depth / 2)}, {b, ColumnMajor(depth)}, {c, RowMajor(n)}, {c, RowMajor(n)},
      {static_cast<typename Gemm::ElementE*>(e),
       Gemm::LayoutE::packed({m, depth / 2 / Gemm::kElementsPerElementE})},
      {1, 0});
  Kernel()(parameters, *reinterpret_cast<typename Kernel::SharedStorage*>(shared));
}

#define SPARSE_PRODUCT(name, Element, Sum)                                                       \
  extern "C" __global__ void name(Element* a, Element* b, Sum* c, void* e, int m, int n, int k) { \
    multiply_sparse(a, b, c, e, m, n, k);                                                        \
  }

SPARSE_PRODUCT(sparse_float16, cutlass::half_t, float)
SPARSE_PRODUCT(sparse_int8, int8_t, int)
