// The struct of a backend's call lists its fields once, in the order in which Python passes them:
//
//   void fields(auto visit) { visit(axis, x, Written{out}); }
//
// The bindings, the graphs and Python's recordings all work from that list.
#pragma once

namespace nonlin {

/// Marks a field whose arrays the call writes.
template <class Field>
struct Written {
  Field& field;
  bool is_float = true;
};
template <class Field, class... Rest>
Written(Field&, Rest...) -> Written<Field>;

template <class Struct>
concept HasFields = requires(Struct call) { call.fields([](auto&&...) {}); };

}  // namespace nonlin
