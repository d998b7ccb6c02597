#include "cuda/kernels/elementwise/dense.h"

namespace nonlin::cuda {

template void launch_dense<__nv_bfloat16>(const Queue&, const Kernel&, const DenseRun&);

}  // namespace nonlin::cuda
