// Giving up the GIL, safely even while the interpreter exits.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace nonlin::bindings {

/// For a call of the C API that may wait for the GIL. Once the interpreter is exiting, Python
/// before 3.14 ends a daemon thread there by unwinding its stack, which our destructors would not
/// survive. The thread sleeps instead, as it does from 3.14 on.
template <class Call>
auto unless_exiting(Call call) {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() { acquire(); }

  /// Runs the signal handlers that are due. If one raises, the error stays set.
  bool has_signal_raised() {
    acquire();
    const bool has_raised = unless_exiting(PyErr_CheckSignals) != 0;
    state_ = PyEval_SaveThread();
    return has_raised;
  }

 private:
  void acquire() const {
    unless_exiting([&] { PyEval_RestoreThread(state_); });
  }

  PyThreadState* state_ = PyEval_SaveThread();
};

/// For a thread that may or may not hold it already.
class HeldGil {
 public:
  HeldGil() = default;
  HeldGil(const HeldGil&) = delete;
  ~HeldGil() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = unless_exiting(PyGILState_Ensure);
};

}  // namespace nonlin::bindings
