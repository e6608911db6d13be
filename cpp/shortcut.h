// A plain call costs about as much as the Python around it would, so its guards are here.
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

// The cheap half of `torch2jax._modes.Neutral`, for a thread that is in that state already.
class Modes {
 public:
  explicit Modes(py::handle hooks)
      : grad_enabled_(hooks.attr("grad_enabled")),
        inference_enabled_(hooks.attr("inference_enabled")),
        autocast_enabled_(hooks.attr("autocast_enabled")),
        function_modes_(hooks.attr("function_modes")),
        reset_(hooks.attr("reset")),
        adopt_thread_count_(hooks.attr("adopt_thread_count")),
        swap_jax_flag_(hooks.attr("swap_jax_flag")),
        inside_call_(hooks.attr("inside_call")),
        main_thread_(hooks.attr("main_thread").cast<unsigned long>()) {}

  bool AreNeutral() const {
    return SwitchesAreNeutral() && !Ask(inference_enabled_) && !Ask(function_modes_);
  }

  void AdoptThreadCount() const {
    if (PyThread_get_thread_ident() != main_thread_) Invoke(adopt_thread_count_);
  }

  // Runs `body` with the lock held and JAX shut out. Both are undone if it raises.
  template <typename Body>
  void Guarded(py::handle enter_lock, py::handle exit_lock, const Body& body) const {
    Invoke(enter_lock);
    const py::object previous = Invoke(swap_jax_flag_, inside_call_);
    const auto leave = [&] {
      Invoke(swap_jax_flag_, previous);
      Invoke(exit_lock);
      if (!SwitchesAreNeutral()) Invoke(reset_);
    };
    try {
      body();
    } catch (const std::exception&) {
      leave();
      throw;
    }
    leave();
  }

 private:
  static bool Ask(py::handle question) { return PyObject_IsTrue(Invoke(question).ptr()); }
  bool SwitchesAreNeutral() const { return Ask(grad_enabled_) && !Ask(autocast_enabled_); }

  py::object grad_enabled_, inference_enabled_, autocast_enabled_, function_modes_, reset_;
  py::object adopt_thread_count_, swap_jax_flag_, inside_call_;
  unsigned long main_thread_;
};

}  // namespace torch2jax
