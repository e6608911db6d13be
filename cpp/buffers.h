// One call's operands and results. `_runtime/buffers.py` describes what Python does with them.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <utility>

#include "python.h"
#include "tensors.h"
#include "xla/ffi/api/ffi.h"

namespace torch2jax {

class Buffers {
 public:
  Buffers(const Exchange& exchange, DLDevice device, ffi::RemainingArgs args, ffi::RemainingRets rets)
      : exchange_(exchange), device_(device), args_(args), rets_(rets), tokens_(EndsInToken(args)) {}

  bool OnCpu() const { return device_.device_type == kDLCPU; }
  size_t OutputCount() const { return rets_.size() - tokens_; }

  // Tensors on XLA's memory, except for copies of the CPU inputs of up to `copied_bytes`.
  // The first `skipped` are None.
  py::list Inputs(size_t copied_bytes, size_t skipped = 0) const {
    py::list inputs(InputCount());
    for (size_t i = 0; i < InputCount(); ++i) {
      if (i < skipped) {
        PyList_SET_ITEM(inputs.ptr(), i, py::none().release().ptr());
        continue;
      }
      const ffi::AnyBuffer buffer = Input(i);
      py::object tensor = exchange_.ToTensor(buffer, device_, Copies(buffer, copied_bytes));
      PyList_SET_ITEM(inputs.ptr(), i, tensor.release().ptr());
    }
    return inputs;
  }

  // The indices of the inputs that `Inputs` does not copy.
  py::list Uncopied(size_t copied_bytes, size_t skipped) const {
    py::list indices;
    for (size_t i = skipped; i < InputCount(); ++i) {
      if (!Copies(Input(i), copied_bytes)) indices.append(i);
    }
    return indices;
  }

  // The indices of the copies, among the `first` of `Inputs`, that now have other bytes.
  py::list Changed(const py::list& first, size_t copied_bytes) const {
    py::list indices;
    for (size_t i = 0; i < first.size(); ++i) {
      if (!first[i].is_none() && HasChanged(first, i, copied_bytes)) indices.append(i);
    }
    return indices;
  }

  bool AnyChanged(const py::list& inputs, size_t count, size_t copied_bytes) const {
    for (size_t i = 0; i < count; ++i) {
      if (HasChanged(inputs, i, copied_bytes)) return true;
    }
    return false;
  }

  bool Copies(size_t index, size_t copied_bytes) const { return Copies(Input(index), copied_bytes); }

  // Where an input is, and how many bytes it has.
  std::pair<uintptr_t, size_t> Extent(size_t index) const {
    const ffi::AnyBuffer buffer = Input(index);
    return {reinterpret_cast<uintptr_t>(buffer.untyped_data()), buffer.size_bytes()};
  }

  py::object Output(size_t index) const { return exchange_.ToTensor(Result(index), device_, false); }

  bool TryWrite(size_t index, py::handle result) const {
    return OnCpu() && exchange_.TryWrite(result, Result(index));
  }

  // XLA's description of the buffers ends with the call, but a traceback can keep this object.
  void Expire() { expired_ = true; }

 private:
  // A call that must keep its place among others takes an XLA token last, and gives one.
  static bool EndsInToken(ffi::RemainingArgs args) {
    if (args.size() == 0) return false;
    return args.get<ffi::AnyBuffer>(args.size() - 1)->element_type() == ffi::DataType::TOKEN;
  }

  size_t InputCount() const { return args_.size() - tokens_; }

  bool Copies(const ffi::AnyBuffer& buffer, size_t copied_bytes) const {
    return OnCpu() && buffer.size_bytes() <= copied_bytes;
  }

  bool HasChanged(const py::list& inputs, size_t index, size_t copied_bytes) const {
    const ffi::AnyBuffer buffer = Input(index);
    return Copies(buffer, copied_bytes) && !exchange_.Equals(inputs[index], buffer);
  }

  ffi::AnyBuffer Input(size_t index) const {
    if (expired_) throw std::runtime_error("the call of these buffers has ended");
    return args_.get<ffi::AnyBuffer>(index).value();
  }

  ffi::AnyBuffer Result(size_t index) const {
    if (expired_ || index >= OutputCount()) throw std::out_of_range("the call has no such result");
    return *rets_.get<ffi::AnyBuffer>(index).value();
  }

  const Exchange& exchange_;
  DLDevice device_;
  ffi::RemainingArgs args_;
  ffi::RemainingRets rets_;
  size_t tokens_;
  bool expired_ = false;
};

}  // namespace torch2jax
