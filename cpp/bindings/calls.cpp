// Each call of core/backend.h is a method whose arguments are its struct's fields.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/operands.h"
#include "cpu/runtime/blas.h"
#include "ops/rows/list.h"

namespace nonlin::bindings {
namespace {

/// Fills in a call's fields. None stands for a missing one, and a sequence for an array or a
/// struct.
class FieldReader {
 public:
  Operands<16> arrays;

  template <class Field>
  void read(py::handle given, Written<Field> written) {
    const auto outer = std::exchange(view_of_, written.is_float ? output_view : writable_view);
    read(given, written.field);
    view_of_ = outer;
  }

  void read(py::handle given, ArrayView& view) { view = arrays.add(view_of_(given)); }
  void read(py::handle given, Params& params) {
    params = params_of(given.cast<std::vector<double>>());
  }
  void read(py::handle given, Reduction& reduction) {
    static constexpr const char* kNames[] = {"none", "sum", "mean", "divisor"};
    reduction = Reduction(index_among(kNames, given.cast<std::string_view>()));
  }
  void read(py::handle given, DType& compute) {
    static constexpr const char* kNames[] = {"float32", "float64"};
    compute = index_among(kNames, given.cast<std::string_view>()) ? DType::float64 : DType::float32;
  }

  template <class Field>
  void read(py::handle given, std::optional<Field>& field) {
    if (!given.is_none()) read(given, field.emplace());
  }

  template <class Field, size_t kCount>
  void read(py::handle given, Field (&fields)[kCount]) {
    const auto items = given.cast<py::tuple>();
    require(items.size() <= kCount, "too many arrays");
    for (size_t i = 0; i < items.size(); ++i) read(items[i], fields[i]);
  }

  template <class Field>
  void read(py::handle given, Field& field) {
    if constexpr (HasFields<Field>) {
      const auto items = given.cast<py::tuple>();
      field.fields([&](auto&&... fields) {
        require(items.size() == sizeof...(fields), "wrong number of arguments");
        size_t next = 0;
        (read(items[next++], fields), ...);
      });
    } else {
      field = given.cast<Field>();
    }
  }

 private:
  ArrayView (*view_of_)(py::handle) = input_view;
};

template <class Call>
void bind_call(py::class_<Backend>& backend, py::dict written, const char* name,
               void (Backend::*method)(const Call&) const) {
  backend.def(name, [method](const Backend& self, const py::args& arguments) {
    FieldReader reader;
    Call call{};
    reader.read(arguments, call);
    double work = 0;
    if constexpr (requires { call.work(); }) work = call.work();
    reader.arrays.run([&] { (self.*method)(call); }, work);
  });
  Call{}.fields([&](auto&&... fields) {
    const auto is_written = []<class Field>(const Field&) {
      return requires(Field each) { each.field; };
    };
    written[name] = py::make_tuple(is_written(fields)...);
  });
}

}  // namespace

void bind_calls(py::module_& module, py::class_<Backend>& backend) {
  py::dict written, row_ops;
  written["elementwise"] = py::make_tuple(false, true);
#define NL_BIND_CALL(method, Call, what) bind_call(backend, written, #method, &Backend::method);
  NL_FOR_EACH_CALL(NL_BIND_CALL)
  for (int op = 0; op < kRowOpCount; ++op) row_ops[kRowOpNames[op]] = op;
  module.attr("IS_WRITTEN") = written;
  module.attr("ROW_OPS") = row_ops;
  module.attr("MOMENTS") = kMoments;
  module.attr("BLAS_FILE") = NL_BLAS_FILE;
  module.def("load_openblas", &cpu::load_openblas);
}

}  // namespace nonlin::bindings
