#include "cuda/kernels/elementwise/dense.h"

namespace nonlin::cuda {

template void launch_dense<float>(const Queue&, const Kernel&, const DenseRun&);

}  // namespace nonlin::cuda
