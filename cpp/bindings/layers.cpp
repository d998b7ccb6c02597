// The arguments here are the members of the calls in core/rows.h and core/layers.h, in their order.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/operands.h"
#include "cpu/runtime/blas.h"
#include "ops/rows/list.h"

namespace nonlin::bindings {
namespace {

using Array = py::handle;

void rows(const Backend& backend, std::string_view op, const std::vector<double>& params,
          int row_rank, Array x, Array other, Array out, Array values, Array dvalues,
          std::string_view reduction, Array weights, Array labels, int64_t ignore_index,
          const py::tuple& sides, const py::tuple& place_sums) {
  static constexpr const char* kReductions[] = {"none", "sum", "mean", "divisor"};
  Operands arrays;
  RowCall call{row_op_index(op),
               params_of(params),
               row_rank,
               arrays.input(x),
               arrays.optional_input(other),
               arrays.optional_output(out),
               arrays.optional_output(values),
               arrays.optional_input(dvalues),
               Reduction(index_among(kReductions, reduction)),
               arrays.optional_input(weights),
               arrays.optional_input(labels),
               ignore_index};
  require(sides.size() <= kMaxSides && place_sums.size() <= kPlaceSums, "too many arrays");
  for (size_t i = 0; i < sides.size(); ++i) call.sides[i] = arrays.optional_input(sides[i]);
  for (size_t i = 0; i < place_sums.size(); ++i) {
    call.place_sums[i] = arrays.optional_output(place_sums[i]);
  }
  arrays.run([&] { backend.rows(call); });
}

void lrn(const Backend& backend, int window_axis, int window_rank, int64_t before, int64_t after,
         double k, double gain, double beta, Array x, Array dy, Array out) {
  Operands arrays;
  const LrnCall call{window_axis,
                     window_rank,
                     before,
                     after,
                     k,
                     gain,
                     beta,
                     arrays.input(x),
                     arrays.optional_input(dy),
                     arrays.output(out)};
  arrays.run([&] { backend.lrn(call); },
             double(call.x.size()) * before + double(call.x.size()) * after);
}

using Layer = std::tuple<int64_t, Array, Array, Array, Array>;

BilinearLayer add_layer(Operands<>& arrays, const Layer& layer) {
  const auto& [batch, x1, x2, weight, bias] = layer;
  return {batch, arrays.input(x1), arrays.input(x2), arrays.input(weight),
          arrays.optional_input(bias)};
}

double work(const BilinearLayer& layer) { return double(layer.batch) * layer.weight.size(); }

void bilinear(const Backend& backend, const Layer& layer, std::optional<Kernel> activation,
              Array out) {
  Operands arrays;
  const BilinearCall call{add_layer(arrays, layer), activation, arrays.output(out)};
  arrays.run([&] { backend.bilinear(call); }, work(call.layer));
}

/// Each gradient is an array or None, and whether to add to it.
void bilinear_backward(const Backend& backend, const Layer& layer, bool in_double, Array dy,
                       std::optional<Kernel> activation, Array y,
                       const std::array<std::pair<Array, bool>, 4>& gradients) {
  Operands arrays;
  const auto gradient = [&](int index) -> std::optional<Gradient> {
    const auto& [array, accumulates] = gradients[index];
    if (array.is_none()) return std::nullopt;
    return Gradient{arrays.output(array), accumulates};
  };
  const BilinearBackwardCall call{add_layer(arrays, layer),
                                  in_double ? DType::float64 : DType::float32,
                                  arrays.input(dy),
                                  activation,
                                  arrays.optional_input(y),
                                  gradient(0),
                                  gradient(1),
                                  gradient(2),
                                  gradient(3)};
  arrays.run([&] { backend.bilinear_backward(call); }, work(call.layer));
}

void copy(const Backend& backend, Array from, Array to) {
  Operands arrays;
  const ArrayView &source = arrays.input(from), &target = arrays.add(writable_view(to));
  arrays.run([&] { backend.copy(source, target); });
}

void matmul(const Backend& backend, Array a, Array b, Array out, bool accumulates) {
  Operands arrays;
  const MatmulCall call{arrays.input(a), arrays.input(b), arrays.output(out), accumulates};
  arrays.run([&] { backend.matmul(call); });
}

}  // namespace

void bind_layers(py::module_& module, py::class_<Backend>& backend) {
  backend.def("rows", &rows)
      .def("copy", &copy)
      .def("matmul", &matmul)
      .def("lrn", &lrn)
      .def("bilinear", &bilinear)
      .def("bilinear_backward", &bilinear_backward);
  module.def("load_openblas", &cpu::load_openblas);
}

}  // namespace nonlin::bindings
