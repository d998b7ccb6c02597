// The arguments here are the members of the calls in core/layers.h, in their order.
#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/operands.h"
#include "cpu/runtime/blas.h"

namespace nonlin::bindings {
namespace {

using Array = py::handle;

void softmax(const Backend& backend, bool log, bool safe, int row_rank, Array saved, Array dy,
             Array out) {
  Operands arrays;
  const SoftmaxCall call{
      log, safe, row_rank, arrays.input(saved), arrays.optional_input(dy), arrays.output(out)};
  arrays.run([&] { backend.softmax(call); });
}

void cross_entropy(const Backend& backend, Array logits, Array target, Array weight,
                   int64_t ignore_index, double smoothing, Reduction reduction, Array loss,
                   Array dloss, Array dlogits) {
  Operands arrays;
  const CrossEntropyCall call{arrays.input(logits),
                              arrays.input(target),
                              arrays.optional_input(weight),
                              ignore_index,
                              smoothing,
                              reduction,
                              arrays.optional_output(loss),
                              arrays.optional_input(dloss),
                              arrays.optional_output(dlogits)};
  arrays.run([&] { backend.cross_entropy(call); });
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

}  // namespace

void bind_layers(py::module_& module, py::class_<Backend>& backend) {
  py::native_enum<Reduction>(module, "Reduction", "enum.Enum")
      .value("none", Reduction::none)
      .value("sum", Reduction::sum)
      .value("mean", Reduction::mean)
      .finalize();
  backend.def("softmax", &softmax)
      .def("cross_entropy", &cross_entropy)
      .def("lrn", &lrn)
      .def("bilinear", &bilinear)
      .def("bilinear_backward", &bilinear_backward);
  module.def("load_openblas", &cpu::load_openblas);
}

}  // namespace nonlin::bindings
