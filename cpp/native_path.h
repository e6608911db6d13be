// The one exception to `_runtime/call.py`: a plain CPU call, with no derivative, rows or key.
//
// A small one takes less time than the Python of the general way would. It sets no thread state,
// because it runs only on a thread that is in that state already. It learns nothing either: where
// the function writes to what it must not, the general way makes the call after all.
#pragma once

#include <algorithm>
#include <exception>
#include <optional>
#include <vector>

#include "buffers.h"
#include "observers.h"
#include "protected.h"
#include "python.h"

namespace torch2jax {

class NativePath {
 public:
  // `hooks` comes from `_runtime.native_path.hooks`.
  explicit NativePath(py::handle hooks)
      : grad_enabled_(hooks.attr("grad_enabled")),
        settings_(hooks.attr("settings")),
        contexts_(hooks.attr("contexts")),
        reset_(hooks.attr("reset")),
        adopt_thread_count_(hooks.attr("adopt_thread_count")),
        swap_jax_flag_(hooks.attr("swap_jax_flag")),
        inside_call_(hooks.attr("inside_call")),
        make_read_only_(hooks.attr("make_read_only")),
        storage_of_(hooks.attr("storage_of")),
        move_kept_(hooks.attr("move_kept")),
        needs_general_way_(hooks.attr("needs_general_way")),
        main_thread_(hooks.attr("main_thread").cast<unsigned long>()) {}

  bool ThreadIsNeutral() const { return SettingsAreNeutral() && NoneOf(contexts_); }

  // `plan` is a `_runtime.native_path.NativeCall`. Returns false if it has not made the call.
  bool Run(PyObject* plan, const Buffers& buffers) const {
    if (PyThread_get_thread_ident() != main_thread_) Invoke(adopt_thread_count_);
    // The lock covers the writing too: a result may be a tensor that the next call overwrites.
    Invoke(Field(plan, kEnterLock));
    const py::object jax_flag = Invoke(swap_jax_flag_, inside_call_);
    std::vector<py::object> shared;  // A weak reference to each storage on XLA's memory.
    const auto leave = [&](bool failed) {
      Invoke(swap_jax_flag_, jax_flag);
      std::exception_ptr interrupt;
      for (const py::object& storage : shared) {
        Persist([&] { Invoke(storage).is_none() || Invoke(move_kept_, storage); }, interrupt);
      }
      Invoke(Field(plan, kExitLock));
      // A function that returns has left its `with` blocks. An interrupt can leave one open.
      if (!(failed ? ThreadIsNeutral() : SettingsAreNeutral())) Invoke(reset_);
      if (interrupt) std::rethrow_exception(interrupt);
    };
    bool succeeded = false;
    try {
      succeeded = CallAndWrite(plan, buffers, shared);
    } catch (const std::exception&) {
      leave(true);
      throw;
    }
    leave(!succeeded);
    return succeeded;
  }

 private:
  enum {
    kCall, kLeaves, kIsOneTensor, kConform, kWeights, kIsModule, kCopiedBytes, kEnterLock, kExitLock
  };

  static py::handle Field(PyObject* plan, int index) { return PyTuple_GET_ITEM(plan, index); }

  bool CallAndWrite(PyObject* plan, const Buffers& buffers, std::vector<py::object>& shared) const {
    const size_t copied_bytes = PyLong_AsSize_t(Field(plan, kCopiedBytes).ptr());
    const py::list inputs = buffers.Inputs(copied_bytes);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (buffers.Copies(i, copied_bytes)) continue;
      const py::handle input = PyList_GET_ITEM(inputs.ptr(), i);
      Invoke(make_read_only_, input);
      shared.push_back(Checked(PyWeakref_NewRef(Invoke(storage_of_, input).ptr(), nullptr)));
    }
    std::optional<RefusalWatch> watch;
    if (!shared.empty() || Field(plan, kIsModule).ptr() == Py_True) watch.emplace();
    const auto saw_refusal = [&watch] { return watch && watch->SawRefusal(); };
    py::object returned;
    try {
      returned = InvokeWithAll(Field(plan, kCall), inputs);
    } catch (py::error_already_set& error) {
      const py::bool_ was_refused = saw_refusal();
      if (needs_general_way_(WithTraceback(error), was_refused).ptr() == Py_True) return false;
      throw;
    }
    const size_t weights = PyLong_AsSize_t(Field(plan, kWeights).ptr());
    if (saw_refusal() || buffers.AnyChanged(inputs, weights, copied_bytes)) return false;
    if (Field(plan, kIsOneTensor).ptr() == Py_True && buffers.TryWrite(0, returned)) return true;
    const py::list results = Invoke(Field(plan, kLeaves), returned);
    for (size_t i = 0; i < buffers.OutputCount(); ++i) {
      const py::object result = results[i];
      if (buffers.TryWrite(i, result)) continue;
      buffers.Output(i).attr("copy_")(Field(plan, kConform)(i, result));
    }
    return true;
  }

  bool SettingsAreNeutral() const { return Ask(grad_enabled_) && NoneOf(settings_); }

  static bool Ask(py::handle question) { return PyObject_IsTrue(Invoke(question).ptr()); }

  static bool NoneOf(const py::tuple& questions) {
    return std::none_of(questions.begin(), questions.end(), Ask);
  }

  py::object grad_enabled_;
  py::tuple settings_, contexts_;
  py::object reset_, adopt_thread_count_, swap_jax_flag_, inside_call_;
  py::object make_read_only_, storage_of_, move_kept_, needs_general_way_;
  unsigned long main_thread_;
};

}  // namespace torch2jax
