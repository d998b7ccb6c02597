// The base class of the activations: a whole call in C++, for plain arrays of one type and shape,
// or plain numbers.
//
// Anything else, and every error, goes to the subclass's `_forward` or `_backward`. The class uses
// Python's C API, because one Python frame or one pybind11 call costs as much as all of np.exp on a
// small array.
#include <pybind11/stl.h>

#include <array>
#include <bit>
#include <cmath>

#include "bindings/bindings.h"
#include "bindings/operands.h"
#include "cpu/backend.h"
#include "cpu/elementwise.h"

namespace nonlin::bindings {
namespace {

enum Route { kForward, kFromX, kFromY, kFromNothing, kRouteCount };

constexpr int64_t kFewElements = 1024;

/// For float32 and for float64. One is missing where the call has to be refused.
using Routes = std::array<std::array<std::optional<Kernel>, 2>, kRouteCount>;

/// By position: the inverted bits of each parameter that a call gives, and 0 for the others.
using ParamsKey = std::array<uint64_t, kMaxParams>;

struct Shortcuts {
  PyObject base;
  Routes routes;
  /// Those of the latest call that gave parameters, since the next is likely to give the same.
  ParamsKey latest_key;
  Routes latest_routes;
};

PyTypeObject* shortcuts_type;
/// A ContextVar with the name that use_backend() was given.
PyObject* backend_choice;
/// One with what flush_subnormals() was given.
PyObject* flush_choice;

struct {
  PyObject *x, *y, *out, *forward, *backward, *variant, *param_names;
} names;

Shortcuts& as_shortcuts(py::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), shortcuts_type)) throw py::type_error("expected Shortcuts");
  return *reinterpret_cast<Shortcuts*>(object.ptr());
}

py::object steal(PyObject* created) { return py::reinterpret_steal<py::object>(created); }

py::object chosen(PyObject* setting) {
  PyObject* value = nullptr;
  PyContextVar_Get(setting, Py_None, &value);
  return checked(value);
}

std::optional<Kernel> kernel_for(const Routes& routes, Route route, DType dtype) {
  std::optional<Kernel> kernel = routes[route][dtype == DType::float64];
  if (!chosen(backend_choice).is_none()) kernel.reset();
  if (kernel && chosen(flush_choice).ptr() == Py_True) kernel = flushing(*kernel, dtype);
  return kernel;
}

/// A constant derivative is a forward pass over the gradient alone.
bool reads_gradient_alone(const Kernel& kernel, py::handle gradient) {
  return gradient && kernel.pass == Pass::forward;
}

/// For a few packed elements, which would not pay for the general loop's setup.
void run_directly(Kernel kernel, DType dtype, const void* first, const void* second, void* out,
                  int64_t count) {
  if (is_from_y(kernel.pass)) kernel.op = cpu::with_output_ends(kernel.op, dtype);
  const void* const inputs[] = {first, second};
  cpu::run_on_few(kernel, dtype, inputs, out, count);
}

/// As run(), for numbers. A gradient has the type of `like`, or is a Python number beside float64.
py::object run_on_numbers(const Routes& routes, Route route, py::handle like, py::handle gradient) {
  double numbers[2], result;
  const std::optional<DType> dtype = store_number(like, &numbers[0]);
  if (!dtype || (gradient && store_number(gradient, &numbers[1]) != dtype)) return {};
  const std::optional<Kernel> kernel = kernel_for(routes, route, *dtype);
  if (!kernel) return {};
  run_directly(*kernel, *dtype, numbers + reads_gradient_alone(*kernel, gradient), numbers + 1,
               &result, 1);
  return new_scalar(&result, *dtype);
}

/// Null if the arrays are not plain. `like` gives the result its layout, and `gradient` may be
/// null.
py::object run(const Routes& routes, Route route, py::handle like, py::handle gradient,
               py::handle out) {
  const std::optional<ArrayView> first = plain_view(like);
  if (!first) return out ? py::object() : run_on_numbers(routes, route, like, gradient);
  const std::optional<Kernel> kernel = kernel_for(routes, route, first->dtype);
  if (!kernel) return {};

  const auto matching_view = [&](py::handle array) {
    std::optional<ArrayView> view = plain_view(array);
    const bool matches =
        view && view->dtype == first->dtype && std::ranges::equal(view->shape, first->shape);
    return matches ? view : std::nullopt;
  };
  const std::optional<ArrayView> second = gradient ? matching_view(gradient) : first;
  if (!second) return {};
  if (out && !(matching_view(out) && can_take_result(out, like) &&
               (!gradient || can_take_result(out, gradient)))) {
    return {};
  }
  py::object result = out ? py::reinterpret_borrow<py::object>(out) : new_result(like, py::none());
  const bool skips_first = reads_gradient_alone(*kernel, gradient);
  if (first->size() <= kFewElements && !is_half(first->dtype) && is_packed(like) &&
      is_packed(result) && (!gradient || is_packed(gradient))) {
    run_directly(*kernel, first->dtype, (skips_first ? second : first)->data, second->data,
                 layout_of(result).data, first->size());
    return result;
  }
  Operands operands;
  if (!skips_first) operands.add(*first);
  if (gradient) operands.add(*second);
  operands.input(result);
  operands.run_elementwise(cpu::backend(), *kernel);
  return result;
}

/// A call's arguments after the first, as the arrays among them and the parameters.
class Arguments {
 public:
  py::handle x, y, out;

  /// `name` is null for a parameter given by position. False if there are too many.
  bool add(PyObject* name, PyObject* value, bool takes_saved) {
    // A name that was not interned counts as a parameter, and that ends in the long way.
    py::handle* array = name == names.out                ? &out
                        : takes_saved && name == names.x ? &x
                        : takes_saved && name == names.y ? &y
                                                         : nullptr;
    if (array) {
      if (value != Py_None) *array = value;
    } else {
      if (count_ == kMaxParams) return false;
      params_[count_++] = {name, value};
    }
    return true;
  }

  /// The routes for these parameters, valid until Python code next runs. Null if they are refused.
  const Routes* routes(py::handle self) const {
    Shortcuts& shortcuts = as_shortcuts(self);
    if (count_ == 0) return &shortcuts.routes;
    const ParamsKey key = make_key(self);
    if (key == ParamsKey{} || key != shortcuts.latest_key) {
      const py::object other = variant(self);
      if (!other) return nullptr;
      shortcuts.latest_key = key;
      shortcuts.latest_routes = as_shortcuts(other).routes;
    }
    return &shortcuts.latest_routes;
  }

 private:
  /// All zeros unless every parameter is a Python number, given once under a known name.
  ParamsKey make_key(py::handle self) const {
    const py::tuple known = self.attr(names.param_names);
    ParamsKey key{};
    for (size_t i = 0; i < count_; ++i) {
      const auto [name, value] = params_[i];
      size_t place = name ? 0 : i;
      while (name && place < known.size() && PyTuple_GET_ITEM(known.ptr(), place) != name) ++place;
      if (place >= std::min(known.size(), key.size()) || key[place] != 0) return {};
      int overflow = 0;
      if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value)) return {};
      const double number = PyFloat_CheckExact(value)
                                ? PyFloat_AS_DOUBLE(value)
                                : double(PyLong_AsLongAndOverflow(value, &overflow));
      if (overflow || std::isnan(number)) return {};
      key[place] = ~std::bit_cast<uint64_t>(number);
    }
    return key;
  }

  py::object variant(py::handle self) const {
    py::list args;
    py::dict kwargs;
    for (const auto& [name, value] : std::span(params_, count_)) {
      if (name) {
        kwargs[name] = py::handle(value);
      } else {
        args.append(py::handle(value));
      }
    }
    const py::object method = self.attr(names.variant);
    const py::tuple positional(args);
    PyObject* found =
        unless_exiting([&] { return PyObject_Call(method.ptr(), positional.ptr(), kwargs.ptr()); });
    if (found || !PyErr_ExceptionMatches(PyExc_TypeError)) return checked(found);
    PyErr_Clear();
    return {};
  }

  size_t count_ = 0;
  std::pair<PyObject*, PyObject*> params_[kMaxParams];
};

py::object try_forward(py::handle self, PyObject* args, PyObject* kwargs) {
  const Py_ssize_t count = PyTuple_GET_SIZE(args);
  Arguments given;
  bool fits = count > 0;
  for (Py_ssize_t i = 1; i < count; ++i)
    fits &= given.add(nullptr, PyTuple_GET_ITEM(args, i), false);
  PyObject *name, *value;
  for (Py_ssize_t at = 0; kwargs && PyDict_Next(kwargs, &at, &name, &value);) {
    fits &= given.add(name, value, false);
  }
  const Routes* routes = fits ? given.routes(self) : nullptr;
  if (!routes) return {};
  return run(*routes, kForward, PyTuple_GET_ITEM(args, 0), {}, given.out);
}

py::object try_backward(py::handle self, PyObject* const* args, Py_ssize_t count, PyObject* keys) {
  Arguments given;
  bool fits = count == 1;
  for (Py_ssize_t i = 0; keys && i < PyTuple_GET_SIZE(keys); ++i) {
    fits &= given.add(PyTuple_GET_ITEM(keys, i), args[count + i], true);
  }
  const Routes* routes = fits ? given.routes(self) : nullptr;
  if (!routes) return {};
  if (given.x) return run(*routes, kFromX, given.x, args[0], given.out);
  if (given.y) return run(*routes, kFromY, given.y, args[0], given.out);
  return run(*routes, kFromNothing, args[0], args[0], given.out);
}

PyObject* forward(PyObject* self, PyObject* args, PyObject* kwargs) {
  return for_python([&] {
    if (py::object y = try_forward(self, args, kwargs)) return y;
    const py::object method = py::getattr(self, names.forward);
    return steal(unless_exiting([&] { return PyObject_Call(method.ptr(), args, kwargs); }));
  });
}

PyObject* backward(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keys) {
  return for_python([&] {
    if (py::object dx = try_backward(self, args, count, keys)) return dx;
    const py::object method = py::getattr(self, names.backward);
    return steal(
        unless_exiting([&] { return PyObject_Vectorcall(method.ptr(), args, count, keys); }));
  });
}

PyMethodDef methods[] = {
    {"backward", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(backward)),
     METH_FASTCALL | METH_KEYWORDS,
     "backward($self, /, dy, *, x=None, y=None, out=None, **params)\n--\n\n"
     "dy * f'(x), with `dy` broadcast to the shape of the saved array.\n\n"
     "`y` alone is enough where `saves` is \"y\". If both are given, `x` is used, because a\n"
     "saturated `y` has lost the tail."},
    {},
};

// The new object is all zeros, which is a Routes with every kernel missing.
PyType_Slot shortcuts_slots[] = {
    {Py_tp_call, reinterpret_cast<void*>(forward)},
    {Py_tp_methods, methods},
    {},
};

PyType_Spec shortcuts_spec = {"nonlin._core.Shortcuts", sizeof(Shortcuts), 0,
                              Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, shortcuts_slots};

}  // namespace

void bind_shortcuts(py::module_& module) {
  const auto intern = [](const char* name) {
    return checked(PyUnicode_InternFromString(name)).release().ptr();
  };
  names = {intern("x"),         intern("y"),        intern("out"),         intern("_forward"),
           intern("_backward"), intern("_variant"), intern("_param_names")};
  shortcuts_type =
      reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&shortcuts_spec)).release().ptr());
  module.attr("Shortcuts") = py::handle(reinterpret_cast<PyObject*>(shortcuts_type));
  backend_choice = checked(PyContextVar_New("backend", Py_None)).release().ptr();
  module.attr("backend_choice") = py::handle(backend_choice);
  flush_choice = checked(PyContextVar_New("flush", Py_None)).release().ptr();
  module.attr("flush_choice") = py::handle(flush_choice);
  module.def("set_routes", [](py::handle shortcuts, const Routes& routes) {
    as_shortcuts(shortcuts).routes = routes;
  });
}

}  // namespace nonlin::bindings
