// A `with` block that Ctrl-C cannot split.
//
// Python can raise KeyboardInterrupt between any two of its instructions, so also at the start of a
// `finally` block or of an `__exit__`, which then never does its work. It cannot raise in C++.
#pragma once

#include <algorithm>
#include <exception>
#include <optional>

#include "python.h"

namespace torch2jax {

// Runs a `step` that only an interrupt can make fail, until it succeeds. The interrupt is noted.
template <typename Step>
void Persist(const Step& step, std::exception_ptr& failure, int tries = 8) {
  // Eight are more than an impatient user's interrupts, and an end for a bug.
  while (tries-- > 0) {
    try {
      return step();
    } catch (const py::error_already_set&) {
      failure = std::current_exception();
    }
  }
}

constexpr size_t kMostArguments = 8;

// Takes `locks` in order, calls `body(*arguments, undo)`, calls what that put in the list `undo`,
// last first, and gives the locks back. An entry of `undo` that raises was interrupted, and is
// called again.
inline py::object Protected(py::handle locks, py::handle body, PyObject* const* arguments, size_t count) {
  static PyObject* const enter = PyUnicode_InternFromString("__enter__");
  static PyObject* const exit = PyUnicode_InternFromString("__exit__");
  py::list undo;
  py::object result;
  std::exception_ptr failure;
  const auto once = [&failure](const auto& step) { Persist(step, failure, 1); };
  Py_ssize_t held = 0;
  once([&] {
    for (; held < PyTuple_GET_SIZE(locks.ptr()); ++held) {
      Checked(PyObject_CallMethodNoArgs(PyTuple_GET_ITEM(locks.ptr(), held), enter));
    }
    PyObject* all[kMostArguments + 1];
    *std::copy_n(arguments, count, all) = undo.ptr();
    result = Checked(PyObject_Vectorcall(body.ptr(), all, count + 1, nullptr));
  });
  for (size_t left = undo.size(); left > 0; --left) {
    Persist([&] { Invoke(PyList_GET_ITEM(undo.ptr(), left - 1)); }, failure);
  }
  while (held-- > 0) {
    PyObject* const all[] = {PyTuple_GET_ITEM(locks.ptr(), held), Py_None, Py_None, Py_None};
    once([&] { Checked(PyObject_VectorcallMethod(exit, all, 4, nullptr)); });
  }
  if (failure) std::rethrow_exception(failure);
  return result;
}

// `protected(locks, body, *arguments)`, without the tuple that pybind11 would make of those.
inline PyObject* CallProtected(PyObject*, PyObject* const* all, Py_ssize_t count) {
  if (count < 2 || count - 2 > Py_ssize_t{kMostArguments} || !PyTuple_Check(all[0])) {
    return PyErr_Format(PyExc_TypeError, "protected takes a tuple of locks, a body and its arguments");
  }
  try {
    return Protected(all[0], all[1], all + 2, count - 2).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
}

// `with Guards(outer, inner):` does what `with outer(), inner():` does, for two of torch's C++
// guards. Both are entered when it is made, and left by `__exit__` or when it is freed, so no Python
// instruction runs while only one holds, and an interrupt before the block begins also leaves them.
class Guards {
 public:
  Guards(py::handle outer, py::handle inner) : outer_(outer), inner_(inner) {}

  void Exit(const py::args&) {
    inner_.reset();
    outer_.reset();
  }

 private:
  class Entered {
   public:
    explicit Entered(py::handle make) : guard_(make()) { guard_.attr("__enter__")(); }
    Entered(const Entered&) = delete;
    ~Entered() {
      PyObject* const result = PyObject_CallMethod(guard_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
      if (!result) PyErr_WriteUnraisable(guard_.ptr());
      Py_XDECREF(result);
    }

   private:
    py::object guard_;
  };

  std::optional<Entered> outer_, inner_;
};

}  // namespace torch2jax
