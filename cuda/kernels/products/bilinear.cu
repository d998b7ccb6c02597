#include <bit>

#include "cuda/kernels/products/bilinear.h"
#include "cuda/kernels/rows/row_team.h"

namespace nonlin::cuda {
namespace {

// `width` neighbouring lanes take one row and output, so that their loads are coalesced, and add
// their sums with shuffles.
template <class T>
__global__ void contract_products(const BilinearTile<T> tile, const T* bias, int width) {
  const int64_t pair = first_item() / width, row = pair / tile.outputs;
  const int lane = threadIdx.x % width;
  T sum = 0;
  if (row < tile.rows) {
    const T *products = tile.products + pair * tile.m, *x1 = tile.x1 + row * tile.m;
    for (int64_t i = lane; i < tile.m; i += width) sum = ::fma(products[i], x1[i], sum);
  }
  sum = across_lanes(sum, width, Plus<T>());
  const int64_t output = pair - row * tile.outputs;
  if (row < tile.rows && lane == 0) {
    tile.per_output[row * tile.pitch + output] = bias ? sum + bias[output] : sum;
  }
}

// One thread for each product, in their order.
template <class T>
__global__ void expand_products(const BilinearTile<T> tile) {
  const int64_t index = first_item(), pair = index / tile.m, row = pair / tile.outputs;
  if (row >= tile.rows) return;
  tile.products[index] = tile.per_output[row * tile.pitch + (pair - row * tile.outputs)] *
                         tile.x1[row * tile.m + (index - pair * tile.m)];
}

// One thread for each element of dx1, which goes down the outputs in a fixed order.
template <class T>
__global__ void add_products(const BilinearTile<T> tile, T* dx1) {
  const int64_t index = first_item(), row = index / tile.m;
  if (row >= tile.rows) return;
  const T* products = tile.products + row * tile.outputs * tile.m + (index - row * tile.m);
  T sum = 0;
  for (int64_t output = 0; output < tile.outputs; ++output) {
    sum = ::fma(tile.per_output[row * tile.pitch + output], products[output * tile.m], sum);
  }
  dx1[index] += sum;
}

}  // namespace

template <class T>
void BilinearTile<T>::contract(const Queue& queue, const T* bias) const {
  const int width = int(std::bit_ceil(uint64_t(std::min<int64_t>(ceil_div(m, 4), kWarp))));
  queue.launch(contract_products<T>, grid_for(rows * outputs * width), *this, bias, width);
}

template <class T>
void BilinearTile<T>::expand(const Queue& queue) const {
  queue.launch(expand_products<T>, grid_for(rows * outputs * m), *this);
}

template <class T>
void BilinearTile<T>::add_to_dx1(const Queue& queue, T* dx1) const {
  queue.launch(add_products<T>, grid_for(rows * m), *this, dx1);
}

template struct BilinearTile<float>;
template struct BilinearTile<double>;

}  // namespace nonlin::cuda
