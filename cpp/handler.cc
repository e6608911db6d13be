// The XLA custom call: hands its buffers to a `torch2jax._runtime.Runner`.
#include <pybind11/pybind11.h>

#include <string>
#include <string_view>
#include <vector>

#include "copies.h"
#include "openmp.h"
#include "shortcut.h"
#include "tensors.h"
#include "threads.h"
#include "worker.h"
#include "xla/ffi/api/ffi.h"

namespace torch2jax {
namespace {

// Set once at import and never freed: XLA's threads may outlive the module.
struct Python {
  Exchange exchange;
  OpenMp openmp;
  Modes modes;
  py::dict runners;  // id -> weak reference to a Runner
  py::object interrupt_is_fatal;
  py::object shortcut = Checked(PyUnicode_InternFromString("shortcut"));
  py::object rerun = Checked(PyUnicode_InternFromString("rerun"));
};
const Python* python = nullptr;
Worker* worker = nullptr;

struct Call {
  DLDevice device;
  int32_t ordinal;
  void* stream;
  int64_t run;
  ffi::RemainingArgs args;
  ffi::RemainingRets rets;

  ffi::AnyBuffer Input(size_t index) const { return args.get<ffi::AnyBuffer>(index).value(); }
  ffi::AnyBuffer Output(size_t index) const { return *rets.get<ffi::AnyBuffer>(index).value(); }
  py::object OutputTensor(size_t index) const {
    return python->exchange.ToTensor(Output(index), device, nullptr);
  }
};

py::object WithTraceback(const py::error_already_set& error) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  return error.value();
}

// `slowly(index, result)` writes a result whose bytes are not what XLA expects.
template <typename Write>
void WriteResults(const py::list& results, const Call& call, const Write& slowly) {
  Copies copies;
  for (size_t i = 0; i < call.rets.size(); ++i) {
    const py::object result = results[i];
    if (!python->exchange.TryWrite(result, call.Output(i), copies)) slowly(i, result);
  }
  copies.Finish(python->openmp);
}

// `shortcut` is a `_runtime.Shortcut`.
void RunPlain(py::handle runner, PyObject* shortcut, const py::list& inputs, const Call& call) {
  const auto field = [shortcut](int index) { return PyTuple_GET_ITEM(shortcut, index); };
  // The lock covers the writing too: a result may be a tensor that the next call overwrites.
  python->modes.Guarded(field(3), field(4), [&] {
    const py::object returned = InvokeWithAll(field(0), inputs);
    Copies copy;
    if (field(2) == Py_True && python->exchange.TryWrite(returned, call.Output(0), copy)) {
      return copy.Finish(python->openmp);
    }
    WriteResults(Invoke(field(1), returned), call, [&](size_t i, auto result) {
      runner.attr("write")(i, result, call.OutputTensor(i));
    });
  });
}

// `rerun` is a `_reruns.Rerun`. Returns whether it made the call.
bool Rerun(PyObject* rerun, const Call& call) {
  const auto field = [rerun](int index) { return py::handle(PyTuple_GET_ITEM(rerun, index)); };
  py::list arguments;
  arguments.append(call.ordinal);
  Copies copies;
  for (size_t i = field(1).cast<size_t>(); i < call.args.size(); ++i) {
    arguments.append(python->exchange.ToTensor(call.Input(i), call.device, &copies));
  }
  copies.Finish(python->openmp);
  py::object results;
  python->modes.Guarded(field(3), field(4), [&] {
    results = InvokeWithAll(field(0), arguments);
    if (results.is_none()) return;
    WriteResults(results, call, [&](size_t i, auto result) { field(2)(call.OutputTensor(i), result); });
  });
  return !results.is_none();
}

// Returns None, or the message of an error that the runner has already put into words.
py::object Run(py::handle runner, const Call& call) {
  const bool on_cpu = call.device.device_type == kDLCPU;
  const bool is_neutral = on_cpu && python->modes.AreNeutral();
  if (is_neutral) python->modes.AdoptThreadCount();
  const py::object shortcut = Checked(PyObject_GetAttr(runner.ptr(), python->shortcut.ptr()));
  const bool is_plain = is_neutral && !shortcut.is_none();
  if (is_neutral && !is_plain) {
    const py::object rerun = Checked(PyObject_GetAttr(runner.ptr(), python->rerun.ptr()));
    if (!rerun.is_none() && Rerun(rerun.ptr(), call)) return py::none();
  }

  py::list inputs(call.args.size());
  std::vector<size_t> lent;
  Copies copies;
  for (size_t i = 0; i < call.args.size(); ++i) {
    const ffi::AnyBuffer buffer = call.Input(i);
    Copies* copy = on_cpu && buffer.size_bytes() <= kCopyLimit ? &copies : nullptr;
    PyList_SET_ITEM(inputs.ptr(), i,
                    python->exchange.ToTensor(buffer, call.device, copy).release().ptr());
    if (!copy) lent.push_back(i);
  }
  copies.Finish(python->openmp);
  if (is_plain && lent.empty()) {
    RunPlain(runner, shortcut.ptr(), inputs, call);
    return py::none();
  }

  py::list shared;
  for (const size_t index : lent) shared.append(index);
  if (const py::object end = is_plain ? runner.attr("lend")(inputs, shared) : py::none();
      !end.is_none()) {
    try {
      RunPlain(runner, shortcut.ptr(), inputs, call);
    } catch (py::error_already_set& error) {
      const py::object message = end(WithTraceback(error));
      if (error.matches(PyExc_KeyboardInterrupt)) throw;
      return message;
    }
    return end(py::none());
  }

  py::list outputs(call.rets.size());
  for (size_t i = 0; i < call.rets.size(); ++i) outputs[i] = call.OutputTensor(i);
  const py::object stream =
      on_cpu ? py::object(py::none()) : py::int_(reinterpret_cast<uintptr_t>(call.stream));
  return runner.attr("run")(inputs, shared, outputs, call.ordinal, stream);
}

ffi::Error Failure(std::string_view name, const std::string& problem) {
  return ffi::Error::Internal(std::string(name) + ": " + problem);
}

py::object FindRunner(uint64_t id) {
  // A loop asks for the same one again and again.
  static uint64_t last_id;
  static PyObject* last = nullptr;
  if (last && id == last_id) {
    if (py::object runner = Invoke(last); !runner.is_none()) return runner;
  }
  PyObject* reference = PyDict_GetItem(python->runners.ptr(), py::int_(id).ptr());
  if (reference == nullptr) return py::none();
  last_id = id;
  Py_XSETREF(last, Py_NewRef(reference));
  return Invoke(last);
}

ffi::Error CallPython(const Call& call, uint64_t id, std::string_view name) {
  if (Interrupts::Hit(call.run, [] { return python->interrupt_is_fatal().cast<bool>(); })) {
    Interrupts::RaiseOnReturn();
    return Failure(name, "KeyboardInterrupt");
  }
  const py::object runner = FindRunner(id);
  if (runner.is_none()) {
    return Failure(name,
                   "this executable calls a torch function that is unknown in this process. Torch "
                   "code is not serialized with it: wrap the function and compile again here.");
  }
  py::object message;
  try {
    message = Run(runner, call);
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) throw;
    message = runner.attr("describe")(WithTraceback(error));
  }
  return message.is_none() ? ffi::Error::Success() : ffi::Error::Internal(py::str(message));
}

ffi::Error EnterPython(const Call& call, uint64_t id, std::string_view name) {
  const KeepSubnormals subnormals;
  const HoldGil gil;
  const Presence presence;
  try {
    return CallPython(call, id, name);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_KeyboardInterrupt)) return Failure(name, error.what());
  } catch (const std::exception& error) {
    return Failure(name, error.what());
  }
  // The call used up the signal, so the caller needs it anew: last, or an audit hook would take it.
  Interrupts::RaiseOnReturn();
  PyErr_SetInterrupt();
  return Failure(name, "KeyboardInterrupt");
}

ffi::Error Handle(const Call& call, uint64_t id, std::string_view name, bool may_move) {
  const Admission admission;
  if (!admission.granted) return Failure(name, "not run, because Python is exiting");
  if (!may_move) return EnterPython(call, id, name);
  return worker->Run(id, [&] { return EnterPython(call, id, name); });
}

ffi::Error OnCpu(int32_t ordinal, ffi::RunId run, ffi::RemainingArgs args, ffi::RemainingRets rets,
                 uint64_t id, std::string_view name, bool may_move) {
  return Handle({{kDLCPU, 0}, ordinal, nullptr, run.run_id, args, rets}, id, name, may_move);
}

ffi::Error OnCuda(void* stream, int32_t ordinal, ffi::RunId run, ffi::RemainingArgs args,
                  ffi::RemainingRets rets, uint64_t id, std::string_view name, bool) {
  return Handle({{kDLCUDA, ordinal}, ordinal, stream, run.run_id, args, rets}, id, name, false);
}

template <typename Binding>
auto WithOperands(Binding&& binding) {
  return std::move(binding)
      .template Ctx<ffi::DeviceOrdinal>()
      .template Ctx<ffi::RunId>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<uint64_t>("id")
      .template Attr<std::string_view>("name")
      .template Attr<bool>("may_move");
}

// Neither has the command-buffer trait: a replayed graph would skip Python.
XLA_FFI_DEFINE_HANDLER(kCpu, OnCpu, WithOperands(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(kCuda, OnCuda,
                       WithOperands(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()));

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("JAXLIB_VERSION") = JAXLIB_VERSION;
  module.attr("COPY_LIMIT") = kCopyLimit;
  module.attr("cpu_handler") = py::capsule(reinterpret_cast<void*>(kCpu));
  module.attr("cuda_handler") = py::capsule(reinterpret_cast<void*>(kCuda));
  module.def("initialize", [](py::handle tensor, py::handle is_zero_tensor, const std::string& library,
                              py::handle modes, py::dict runners, py::object interrupt_is_fatal) {
    python = new Python{Exchange(tensor, is_zero_tensor), OpenMp(library), Modes(modes), runners,
                        interrupt_is_fatal};
    worker = new Worker(python->openmp);
  });
  module.def("copy", [](py::handle output, py::handle result) {
    Copies copy;
    const bool possible = python->exchange.TryWrite(result, output, copy);
    copy.Finish(python->openmp);
    return possible;
  });
  module.def("refuse_calls", [] { Admission::closed_by = PyThread_get_thread_ident(); });
  module.def("seconds_idle", Admission::SecondsIdle);
  module.def("stop_calls", [] {
    for (const auto thread : Presence::threads) PyThreadState_SetAsyncExc(thread, PyExc_SystemExit);
  });
}

}  // namespace torch2jax
