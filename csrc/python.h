// What the bindings share: letting go of the GIL, and turning errors into exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "kernels/system.h"

namespace pdkv {

namespace nb = nanobind;

using u64 = uint64_t;
using Words = std::vector<u64>;
using Pair = std::pair<u64, u64>;

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // An exiting interpreter ends its daemon threads by unwinding them, which would abort the
      // process from inside a binding. Wait here for the exit instead.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

template <class Work>
auto without_gil(Work work) {
  WithoutGil released;
  return work();
}

[[noreturn]] inline void raise(const Error& error) {
  if (error.code == EINVAL) throw nb::value_error(error.message.c_str());
  if (error.code == ENOMEM) {
    PyErr_SetString(PyExc_MemoryError, error.message.c_str());
  } else {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code, error.message.c_str()).ptr());
  }
  throw nb::python_error();
}

inline void check(const Failure& failure) {
  if (failure) raise(*failure);
}

template <class T>
T unwrap(Result<T> result) {
  if (auto* error = std::get_if<Error>(&result)) raise(*error);
  return std::move(std::get<T>(result));
}

void bind_copiers(nb::module_& m);
void bind_sockets(nb::module_& m);
void bind_halves(nb::module_& m);

}  // namespace pdkv
