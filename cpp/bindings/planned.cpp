// A function that skips its Python code for a call of a kind that it has often seen, and
// runs the backend's calls as they were recorded. python/nonlin/_ops/plans.py makes the plans.
#include <pybind11/stl.h>
#include <structmember.h>

#include <array>
#include <list>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>

#include "bindings/bindings.h"
#include "bindings/call_key.h"
#include "bindings/operands.h"
#include "bindings/python_calls.h"
#include "core/graph.h"
#include "cpu/runtime/threads.h"

namespace nonlin::bindings {
namespace {

/// Making a plan takes about as long as this many calls.
constexpr int kCallsBeforePlanning = 16;
constexpr size_t kMaxEntries = 512, kMaxResults = 24, kMaxValues = 12;

py::tuple as_tuple(const auto& items) {
  py::tuple tuple(items.size());
  for (size_t i = 0; i < items.size(); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, py::handle(items[i]).inc_ref().ptr());
  return tuple;
}

struct Plan {
  /// Its slots are the operands, and then the results.
  Graph* graph;
  /// For each result, an array like it and None, or a function that allocates it and one that
  /// gives its address, or the number of the operand that takes it and what says whether it may.
  std::vector<std::pair<py::object, py::object>> results;
  /// None, or what gives the op's results for a tuple of these and then the op's values.
  py::object finish;
  /// For each of those values, the number of its operand, or else -1 and the value itself.
  std::vector<std::pair<int, py::object>> values;
  /// The places of the results that the call returns, with -1 for None.
  std::vector<int> picks;
  /// What takes a tuple of them and makes what it returns, or None if that is the only one.
  py::object pack;
  /// What gives the most threads to use. None unless it is worth threads and handing the GIL over.
  py::object max_threads;
  /// The bytes that each operand spans.
  std::vector<uintptr_t> extents;
  py::object kept_alive;
  /// The graph takes one call at a time.
  mutable bool is_running = false;

  /// Whether the operand lies apart from all that are not the very same array.
  bool lies_apart(const CallKey& key, size_t out) const {
    const std::span addresses = key.addresses();
    for (size_t i = 0; i < addresses.size(); ++i) {
      if (addresses[i] < addresses[out] + extents[out] &&
          addresses[out] < addresses[i] + extents[i] && key.operands()[i] != key.operands()[out])
        return false;
    }
    return true;
  }

  /// Null if a label or an `out` is bad, or if another thread is in the graph.
  py::object run(const CallKey& key) const {
    const size_t count = key.operands().size();
    uintptr_t addresses[CallKey::kMaxOperands + kMaxResults];
    py::object made[kMaxResults];
    std::ranges::copy(key.addresses(), addresses);
    for (size_t i = 0; i < results.size(); ++i) {
      const auto& [source, ask] = results[i];
      if (PyLong_CheckExact(source.ptr())) {
        const size_t out = PyLong_AsSize_t(source.ptr());
        made[i] = py::reinterpret_borrow<py::object>(key.operands()[out]);
        if (!lies_apart(key, out) || call(ask, made[i]).ptr() != Py_True) return {};
        addresses[count + i] = addresses[out];
      } else if (ask.is_none()) {
        made[i] = new_result(source, py::none());
        addresses[count + i] = uintptr_t(layout_of(made[i]).data);
      } else {
        made[i] = call(source);
        addresses[count + i] = integer_in(call(ask, made[i]));
      }
    }
    if (!run_graph({addresses, count + results.size()})) return {};
    if (finish.is_none()) return picked([&](int place) { return made[place]; });
    const py::tuple all = as_tuple(std::span(made, results.size()));
    PyObject* args[1 + kMaxValues] = {all.ptr()};
    std::ranges::transform(values, args + 1, [&](const auto& value) {
      return value.first < 0 ? value.second.ptr() : key.operands()[value.first];
    });
    const py::object finished = vectorcall(finish, args, 1 + values.size());
    return picked([&](int place) { return checked(PySequence_GetItem(finished.ptr(), place)); });
  }

  py::object picked(auto result_at) const {
    if (pack.is_none()) return result_at(picks[0]);
    const py::tuple items(picks.size());
    for (size_t i = 0; i < picks.size(); ++i) {
      py::object item = picks[i] < 0 ? py::none() : result_at(picks[i]);
      PyTuple_SET_ITEM(items.ptr(), i, item.release().ptr());
    }
    return call(pack, items);
  }

  bool run_graph(std::span<const uintptr_t> addresses) const {
    const int threads = max_threads.is_none() ? 0 : int(integer_in(call(max_threads)));
    if (std::exchange(is_running, true)) return false;
    struct Restore {
      bool& is_running;
      int limit;
      ~Restore() { is_running = false, cpu::limit_threads(limit); }
    } const restore{is_running, cpu::limit_threads(1)};
    cpu::limit_threads(std::min(restore.limit, threads));
    try {
      threads ? run_without_gil([&] { graph->run(addresses); }) : graph->run(addresses);
      return true;
    } catch (const std::out_of_range&) {
      return false;
    }
  }
};

struct Entry {
  std::string key;
  py::tuple named;
  int calls = 0;
  std::optional<Plan> plan = {};
};

/// The entries that were used last.
class Entries {
 public:
  std::shared_ptr<Entry> find(std::string_view key) {
    const auto found = places_.find(key);
    if (found == places_.end()) return nullptr;
    order_.splice(order_.begin(), order_, found->second);
    return order_.front();
  }

  void add(const std::shared_ptr<Entry>& entry) {
    if (places_.contains(entry->key)) return;
    places_.emplace(entry->key, order_.insert(order_.begin(), entry));
    if (order_.size() > kMaxEntries) remove(order_.back()->key);
  }

  void remove(std::string_view key) {
    const auto place = places_.extract(key);
    if (!place) return;
    // Destroying it may run Python code, so that comes last.
    const std::shared_ptr<Entry> dying = *place.mapped();
    order_.erase(place.mapped());
  }

 private:
  /// The latest is first.
  std::list<std::shared_ptr<Entry>> order_;
  std::unordered_map<std::string_view, decltype(order_)::iterator> places_;
};

// They are apart, so that calls that never come again cannot push a plan out. Neither is destroyed,
// since the interpreter is gone by then.
auto &with_plans = *new Entries, &without_plans = *new Entries;
/// The ContextVars on which a call may depend.
auto& settings = *new std::vector<py::object>;

struct Planned {
  PyObject base;
  vectorcallfunc vectorcall;
  PyObject *dict, *weak_references, *function, *planner;
};

bool add_call(CallKey& key, py::handle function, std::span<PyObject* const> args, PyObject* names) {
  const auto add = [&](py::handle value) { return key.add(value); };
  return std::ranges::all_of(args, add) && add(names ? names : Py_None) && key.add_name(function) &&
         std::ranges::all_of(settings, [&](const py::object& setting) {
           PyObject* value = nullptr;
           PyContextVar_Get(setting.ptr(), nullptr, &value);
           return value ? add(checked(value)) : add(Py_None);
         });
}

std::shared_ptr<Entry> entry_of(const CallKey& key) {
  if (auto entry = with_plans.find(key.bytes())) return entry;
  if (auto entry = without_plans.find(key.bytes())) return entry;
  auto entry = std::make_shared<Entry>(Entry{std::string(key.bytes()), as_tuple(key.named())});
  without_plans.add(entry);
  return entry;
}

/// Makes the call through the planner, which gives its result and a plan or None.
py::object call_and_plan(const Planned& self, const std::shared_ptr<Entry>& entry,
                         const CallKey& key, std::span<PyObject* const> args, PyObject* names) {
  py::list values;
  for (PyObject* value : args) values.append(py::handle(value));
  const py::tuple outcome = call(self.planner, py::handle(self.function), values,
                                 py::handle(names ? names : Py_None), as_tuple(key.operands()));
  if (!outcome[1].is_none()) {
    const py::tuple parts = outcome[1];
    Plan plan{parts[0].cast<Graph*>(),
              parts[1].cast<decltype(Plan::results)>(),
              parts[2],
              parts[3].cast<decltype(Plan::values)>(),
              parts[4].cast<std::vector<int>>(),
              parts[5],
              parts[6],
              parts[7].cast<std::vector<uintptr_t>>(),
              parts};
    if (plan.results.size() <= kMaxResults && plan.values.size() <= kMaxValues) {
      entry->plan = std::move(plan);
      without_plans.remove(entry->key);
      with_plans.add(entry);
    }
  }
  return outcome[0];
}

PyObject* call_planned(PyObject* object, PyObject* const* args, size_t flags, PyObject* names) {
  return for_python([&] {
    const Planned& self = *reinterpret_cast<Planned*>(object);
    const std::span all(args, PyVectorcall_NARGS(flags) + (names ? PyTuple_GET_SIZE(names) : 0));
    if (CallKey key; add_call(key, object, all, names)) {
      const std::shared_ptr<Entry> entry = entry_of(key);
      if (entry->plan) {
        if (py::object result = entry->plan->run(key)) return result;
      } else if (entry->calls < kCallsBeforePlanning && ++entry->calls == kCallsBeforePlanning) {
        return call_and_plan(self, entry, key, all, names);
      }
    }
    return vectorcall(self.function, args, flags, names);
  });
}

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject *function, *planner;
  if (!PyArg_ParseTuple(args, "OO", &function, &planner)) return nullptr;
  // Such functions are made on import and stay, so the type has no deallocator.
  auto* self = reinterpret_cast<Planned*>(type->tp_alloc(type, 0));
  if (!self) return nullptr;
  self->vectorcall = call_planned;
  self->function = Py_NewRef(function);
  self->planner = Py_NewRef(planner);
  return &self->base;
}

PyObject* as_method(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Planned, vectorcall), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Planned, weak_references), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Planned, dict), READONLY, nullptr},
    {},
};
PyGetSetDef attributes[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr},
    {},
};
PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_descr_get, reinterpret_cast<void*>(as_method)},
    {Py_tp_members, members},
    {Py_tp_getset, attributes},
    {},
};
PyType_Spec spec = {"nonlin._core.Planned", sizeof(Planned), 0,
                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_HAVE_VECTORCALL |
                        Py_TPFLAGS_METHOD_DESCRIPTOR,
                    slots};

}  // namespace

void bind_planned(py::module_& module) {
  module.attr("Planned") = checked(PyType_FromSpec(&spec));
  module.attr("CALLS_BEFORE_PLANNING") = kCallsBeforePlanning;
  module.def("gil_releases", [] { return gil_releases; });
  module.def("key_by_identity", [](py::type type) { set_key_role(type, {}); });
  module.def("key_by_attributes", [](py::type type, std::vector<py::str> names) {
    // Python's cache of attributes knows a name by its address.
    for (py::str& name : names) PyUnicode_InternInPlace(&name.ptr());
    set_key_role(type, {std::move(names), {}});
  });
  module.def("key_as_tensor", [](py::type type, decltype(TensorQuestions::usual) usual,
                                 py::object modes, py::object device, py::object is_grad_enabled) {
    set_key_role(type, {{}, {{usual, modes, device, is_grad_enabled, DlExchange::of(type.ptr())}}});
  });
  module.def("key_by_setting", [](py::object setting) { settings.push_back(setting); });
}

}  // namespace nonlin::bindings
