// Calls into Python without pybind11's argument packing, which costs as much as a small kernel.
#pragma once

#include <pybind11/pybind11.h>

namespace torch2jax {

namespace py = pybind11;

inline py::object Checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object Invoke(py::handle callable) { return Checked(PyObject_CallNoArgs(callable.ptr())); }

inline py::object Invoke(py::handle callable, py::handle argument) {
  return Checked(PyObject_CallOneArg(callable.ptr(), argument.ptr()));
}

inline py::object InvokeWithAll(py::handle callable, const py::list& arguments) {
  PyObject* const* items = PySequence_Fast_ITEMS(arguments.ptr());
  return Checked(PyObject_Vectorcall(callable.ptr(), items, arguments.size(), nullptr));
}

inline py::object WithTraceback(const py::error_already_set& error) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  return error.value();
}

}  // namespace torch2jax
