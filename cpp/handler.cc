// The XLA custom call: hands its buffers to a `torch2jax._runtime.runner.Runner`.
#include <pybind11/pybind11.h>

#include <string>
#include <string_view>

#include "buffers.h"
#include "native_path.h"
#include "observers.h"
#include "philox.h"
#include "protected.h"
#include "python.h"
#include "tensors.h"
#include "threads.h"
#include "worker.h"
#include "xla/ffi/api/ffi.h"

namespace torch2jax {
namespace {

// Set once at import and never freed: XLA's threads may outlive the module.
struct Python {
  Exchange exchange;
  NativePath native_path;
  py::dict runners;  // id -> weak reference to a Runner
  py::object interrupt_is_fatal, find_interruption;
  py::object native_call = Checked(PyUnicode_InternFromString("native_call"));
  py::object run = Checked(PyUnicode_InternFromString("run"));
};
const Python* python = nullptr;
Worker* worker = nullptr;

struct Call {
  DLDevice device;
  int32_t ordinal;
  void* stream;
  int64_t run;
  uint64_t site;  // See `_runtime/pairing.py`.
  ffi::RemainingArgs args;
  ffi::RemainingRets rets;
};

void Run(py::handle runner, const Call& call) {
  const Buffers buffers(python->exchange, call.device, call.args, call.rets);
  const py::object plan = Checked(PyObject_GetAttr(runner.ptr(), python->native_call.ptr()));
  if (!plan.is_none() && buffers.OnCpu() && python->native_path.ThreadIsNeutral()) {
    if (python->native_path.Run(plan.ptr(), buffers)) return;
  }
  struct Lent {
    py::object buffers;
    ~Lent() { buffers.cast<Buffers&>().Expire(); }
  } lent{py::cast(buffers, py::return_value_policy::copy)};
  const py::object stream =
      buffers.OnCpu() ? py::object(py::none()) : py::int_(reinterpret_cast<uintptr_t>(call.stream));
  runner.attr(python->run)(lent.buffers, call.ordinal, stream, call.run, call.site);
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
  try {
    Run(runner, call);
    return ffi::Error::Success();
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) throw;
    const py::object raised = WithTraceback(error);
    const py::object interruption = python->find_interruption(raised);
    if (interruption.is_none()) return ffi::Error::Internal(py::str(runner.attr("describe")(raised)));
    Interrupts::RaiseOnReturn(interruption);
    return Failure(name, "stopped by a signal handler");
  }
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
                 uint64_t id, std::string_view name, bool may_move, uint64_t site) {
  return Handle({{kDLCPU, 0}, ordinal, nullptr, run.run_id, site, args, rets}, id, name, may_move);
}

ffi::Error OnCuda(void* stream, int32_t ordinal, ffi::RunId run, ffi::RemainingArgs args,
                  ffi::RemainingRets rets, uint64_t id, std::string_view name, bool, uint64_t site) {
  return Handle({{kDLCUDA, ordinal}, ordinal, stream, run.run_id, site, args, rets}, id, name, false);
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
      .template Attr<bool>("may_move")
      .template Attr<uint64_t>("site");
}

// Neither has the command-buffer trait: a replayed graph would skip Python.
XLA_FFI_DEFINE_HANDLER(kCpu, OnCpu, WithOperands(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER(kCuda, OnCuda,
                       WithOperands(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()));

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("JAXLIB_VERSION") = JAXLIB_VERSION;
  module.attr("cpu_handler") = py::capsule(reinterpret_cast<void*>(kCpu));
  module.attr("cuda_handler") = py::capsule(reinterpret_cast<void*>(kCuda));
  py::class_<Buffers>(module, "XlaBuffers")
      .def("inputs", &Buffers::Inputs, py::arg(), py::arg("skipped") = 0)
      .def("uncopied", &Buffers::Uncopied)
      .def("changed", &Buffers::Changed)
      .def("extent", &Buffers::Extent)
      .def("output", &Buffers::Output)
      .def("try_write", &Buffers::TryWrite);
  py::class_<CounterDraws>(module, "CounterDraws")
      .def(py::init<const std::string&>())
      .def("uniform", &CounterDraws::Uniform)
      .def("normal", &CounterDraws::Normal)
      .def("exponential", &CounterDraws::Exponential)
      .def("bernoulli", &CounterDraws::Bernoulli)
      .def("integers", &CounterDraws::Integers)
      .def("multinomial", &CounterDraws::Multinomial);
  module.def("initialize", [](py::handle tensor, py::handle is_zero_tensor, const std::string& library,
                              py::handle hooks, py::dict runners, py::object interrupt_is_fatal,
                              py::object find_interruption) {
    python = new Python{Exchange(tensor, is_zero_tensor), NativePath(hooks), runners,
                        interrupt_is_fatal, find_interruption};
    worker = new Worker(library);
  });
  static PyMethodDef fast_calls[] = {
      {"protected", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(CallProtected)),
       METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), fast_calls) != 0) throw py::error_already_set();
  py::class_<Guards>(module, "Guards")
      .def(py::init<py::handle, py::handle>())
      .def("__enter__", [](const Guards&) {})
      .def("__exit__", &Guards::Exit);
  module.def("int32_pair", [](int32_t first, int32_t second) {
    int32_t pair[] = {first, second};
    const int64_t size = 2;
    return python->exchange.ToTensor(pair, sizeof pair, {kDLInt, 32, 1}, {&size, 1}, {kDLCPU, 0});
  });
  module.def("stamps", Stamps);
  module.def("nodes_behind", NodesBehind);
  module.def("checksum", Checksum);
  module.def("dot_and_norm", DotAndNorm);
  py::class_<RefusalWatch>(module, "RefusalWatch")
      .def(py::init<>())
      .def_static("set_message", &RefusalWatch::SetMessage)
      .def("saw_refusal", &RefusalWatch::SawRefusal)
      .def("close", &RefusalWatch::Close);
  module.def("threads_started", ThreadsStarted);
  module.def("refuse_calls", [] { Admission::closed_by = PyThread_get_thread_ident(); });
  module.def("seconds_idle", Admission::SecondsIdle);
  module.def("before_waiting", [] { worker->BeforeWaiting(); });
  module.def("give_way_to_xla", [] { worker->GiveWayToXla(); });
  module.def("calls_ended", [] { return Admission::ended.load(); });
  module.def("stop_calls", [] {
    for (const auto thread : Presence::threads) PyThreadState_SetAsyncExc(thread, PyExc_SystemExit);
  });
}

}  // namespace torch2jax
