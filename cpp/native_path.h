// The one exception to `_runtime/call.py`: a plain CPU call whose inputs are all small.
//
// Such a call takes less time than the Python of the general way would. It needs no input guard,
// because the function only ever gets copies, and no thread state set, because it runs only on a
// thread that is in that state already.
#pragma once

#include <algorithm>

#include "buffers.h"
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
        main_thread_(hooks.attr("main_thread").cast<unsigned long>()) {}

  bool ThreadIsNeutral() const { return SettingsAreNeutral() && NoneOf(contexts_); }

  // `plan` is a `_runtime.native_path.NativeCall`.
  void Run(PyObject* plan, const Buffers& buffers) const {
    enum { kCall, kLeaves, kIsOneTensor, kConform, kEnterLock, kExitLock };
    const auto field = [plan](int index) { return py::handle(PyTuple_GET_ITEM(plan, index)); };
    if (PyThread_get_thread_ident() != main_thread_) Invoke(adopt_thread_count_);
    const py::list inputs = buffers.Inputs(SIZE_MAX);
    // The lock covers the writing too: a result may be a tensor that the next call overwrites.
    Invoke(field(kEnterLock));
    const py::object jax_flag = Invoke(swap_jax_flag_, inside_call_);
    const auto leave = [&](bool failed) {
      Invoke(swap_jax_flag_, jax_flag);
      Invoke(field(kExitLock));
      // A function that returns has left its `with` blocks. An interrupt can leave one open.
      if (!(failed ? ThreadIsNeutral() : SettingsAreNeutral())) Invoke(reset_);
    };
    try {
      const py::object returned = InvokeWithAll(field(kCall), inputs);
      if (field(kIsOneTensor).ptr() != Py_True || !buffers.TryWrite(0, returned)) {
        const py::list results = Invoke(field(kLeaves), returned);
        for (size_t i = 0; i < buffers.OutputCount(); ++i) {
          const py::object result = results[i];
          if (buffers.TryWrite(i, result)) continue;
          buffers.Output(i).attr("copy_")(field(kConform)(i, result));
        }
      }
    } catch (const std::exception&) {
      leave(true);
      throw;
    }
    leave(false);
  }

 private:
  bool SettingsAreNeutral() const { return Ask(grad_enabled_) && NoneOf(settings_); }

  static bool Ask(py::handle question) { return PyObject_IsTrue(Invoke(question).ptr()); }

  static bool NoneOf(const py::tuple& questions) {
    return std::none_of(questions.begin(), questions.end(), Ask);
  }

  py::object grad_enabled_;
  py::tuple settings_, contexts_;
  py::object reset_, adopt_thread_count_, swap_jax_flag_, inside_call_;
  unsigned long main_thread_;
};

}  // namespace torch2jax
