// A `with` block that Ctrl-C cannot split.
//
// Python can raise KeyboardInterrupt between any two of its instructions, so also at the start of a
// `finally` block or of an `__exit__`, which then never does its work. It cannot raise in C++.
#pragma once

#include <exception>

#include "python.h"

namespace torch2jax {

// Takes `locks` in order, calls `body(undo)`, calls what that put in the list `undo`, last first,
// and gives the locks back. An entry of `undo` that raises was interrupted, and is called again.
inline py::object Protected(const py::tuple& locks, py::handle body) {
  constexpr int kTries = 8;  // More than an impatient user's interrupts, and an end for a bug.
  py::list undo;
  py::object result;
  std::exception_ptr failure;
  const auto succeeds = [&failure](const auto& step) {
    try {
      step();
      return true;
    } catch (const py::error_already_set&) {
      failure = std::current_exception();
      return false;
    }
  };
  size_t held = 0;
  succeeds([&] {
    for (; held < locks.size(); ++held) Invoke(locks[held].attr("__enter__"));
    result = Invoke(body, undo);
  });
  for (size_t left = undo.size(); left > 0; --left) {
    for (int tries = 0; tries < kTries && !succeeds([&] { Invoke(undo[left - 1]); });) ++tries;
  }
  while (held-- > 0) {
    succeeds([&] { locks[held].attr("__exit__")(py::none(), py::none(), py::none()); });
  }
  if (failure) std::rethrow_exception(failure);
  return result;
}

}  // namespace torch2jax
