// XLA buffers as torch tensors and back, through DLPack's C exchange table.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <optional>
#include <stdexcept>

#include "python.h"
#include "xla/ffi/api/ffi.h"

namespace torch2jax {

namespace ffi = xla::ffi;

inline DLDataType ToDLPack(ffi::DataType type) {
  using T = ffi::DataType;
  const auto of = [type](DLDataTypeCode code) {
    return DLDataType{static_cast<uint8_t>(code), static_cast<uint8_t>(8 * ffi::ByteWidth(type)), 1};
  };
  switch (type) {
    case T::PRED: return of(kDLBool);
    case T::S8: case T::S16: case T::S32: case T::S64: return of(kDLInt);
    case T::U8: case T::U16: case T::U32: case T::U64: return of(kDLUInt);
    case T::F16: case T::F32: case T::F64: return of(kDLFloat);
    case T::BF16: return of(kDLBfloat);
    case T::C64: case T::C128: return of(kDLComplex);
    case T::F8E4M3FN: return of(kDLFloat8_e4m3fn);
    case T::F8E4M3FNUZ: return of(kDLFloat8_e4m3fnuz);
    case T::F8E5M2: return of(kDLFloat8_e5m2);
    case T::F8E5M2FNUZ: return of(kDLFloat8_e5m2fnuz);
    case T::F8E8M0FNU: return of(kDLFloat8_e8m0fnu);
    default: throw std::invalid_argument("XLA passed a dtype that torch does not have");
  }
}

class Exchange {
 public:
  Exchange(py::handle tensor_type, py::handle is_zero_tensor)
      : tensor_type_(reinterpret_cast<PyTypeObject*>(tensor_type.inc_ref().ptr())),
        is_neg_(py::object(tensor_type.attr("is_neg")).release()),
        is_zero_(is_zero_tensor.inc_ref()) {
    const py::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
    api_ = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api_ == nullptr) throw py::error_already_set();
    if (api_->header.version.major != DLPACK_MAJOR_VERSION) {
      throw py::import_error("this torch has a newer DLPack than torch2jax: upgrade torch2jax");
    }
  }

  // A tensor on the buffer's memory or, with `copy`, on a copy of it.
  py::object ToTensor(const ffi::AnyBuffer& buffer, DLDevice device, bool copy) const {
    const DLDataType dtype = ToDLPack(buffer.element_type());
    void* data = buffer.untyped_data();
    return copy ? ToTensor(data, buffer.size_bytes(), dtype, buffer.dimensions(), device)
                : ToTensor(data, std::nullopt, dtype, buffer.dimensions(), device);
  }

  py::object ToTensor(void* source, std::optional<size_t> copied_bytes, DLDataType dtype,
                      ffi::Span<const int64_t> dims, DLDevice device) const {
    const size_t rank = dims.size(), bytes = copied_bytes.value_or(0);
    // One allocation holds the header, the shape, the strides and the copy.
    const size_t header = sizeof(DLManagedTensorVersioned) + 2 * rank * sizeof(int64_t);
    auto* managed = new (::operator new(header + kAlignment + bytes)) DLManagedTensorVersioned{};
    auto* shape = reinterpret_cast<int64_t*>(managed + 1);
    int64_t* strides = shape + rank;
    int64_t stride = 1;
    for (size_t axis = rank; axis-- > 0;) {
      shape[axis] = dims[axis];
      strides[axis] = stride;
      stride *= std::max<int64_t>(dims[axis], 1);
    }
    void* data = source;
    if (copied_bytes) {
      const uintptr_t end = reinterpret_cast<uintptr_t>(strides + rank);
      data = reinterpret_cast<void*>((end + kAlignment - 1) / kAlignment * kAlignment);
      if (bytes > 0) std::memcpy(data, source, bytes);
    }
    managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed->deleter = [](DLManagedTensorVersioned* self) { ::operator delete(self); };
    managed->dl_tensor = {data, device, static_cast<int32_t>(rank), dtype, shape, strides, 0};

    void* tensor = nullptr;
    if (api_->managed_tensor_to_py_object_no_sync(managed, &tensor) != 0) {
      throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
  }

  // Writes `value` to a CPU buffer, if it is small and its bytes are exactly what XLA expects.
  bool TryWrite(py::handle value, const ffi::AnyBuffer& buffer) const {
    DLTensor tensor;
    // DLPack drops torch's conjugate and negative bits, so those go through `copy_`.
    if (buffer.size_bytes() > kSerialCopyBytes || ToDLPack(buffer.element_type()).code == kDLComplex ||
        !DescribeLike(value, buffer, tensor)) {
      return false;
    }
    // A view of a tensor without memory has its offset for an address.
    const bool may_lack_memory = reinterpret_cast<uintptr_t>(Start(tensor)) < kLargestOffset;
    if (Is(is_neg_, value) || (may_lack_memory && Is(is_zero_, value))) return false;
    if (buffer.size_bytes() > 0) std::memcpy(buffer.untyped_data(), Start(tensor), buffer.size_bytes());
    return true;
  }

  // Whether `value`, which began as a copy of a CPU buffer, still is one.
  bool Equals(py::handle value, const ffi::AnyBuffer& buffer) const {
    DLTensor tensor;
    return buffer.size_bytes() == 0 ||
           (DescribeLike(value, buffer, tensor) &&
            std::memcmp(buffer.untyped_data(), Start(tensor), buffer.size_bytes()) == 0);
  }

 private:
  static constexpr size_t kAlignment = 64;
  // A larger result is left to torch, which copies on all of its threads.
  static constexpr size_t kSerialCopyBytes = 512 * 1024;
  static constexpr uintptr_t kLargestOffset = uintptr_t{1} << 44;

  static bool Is(py::handle question, py::handle value) {
    return Invoke(question, value).ptr() != Py_False;
  }

  static const char* Start(const DLTensor& tensor) {
    return static_cast<const char*>(tensor.data) + tensor.byte_offset;
  }

  bool Describe(py::handle value, DLTensor& tensor) const {
    if (Py_TYPE(value.ptr()) != tensor_type_) return false;
    if (api_->dltensor_from_py_object_no_sync(value.ptr(), &tensor) != 0) {
      PyErr_Clear();
      return false;
    }
    return tensor.data != nullptr && tensor.device.device_type == kDLCPU;
  }

  // As `Describe`, for a tensor with the buffer's dtype, shape and row-major order.
  bool DescribeLike(py::handle value, const ffi::AnyBuffer& buffer, DLTensor& tensor) const {
    const DLDataType dtype = ToDLPack(buffer.element_type());
    const auto dims = buffer.dimensions();
    if (!Describe(value, tensor) || tensor.dtype.code != dtype.code || tensor.dtype.bits != dtype.bits ||
        tensor.dtype.lanes != 1 || static_cast<size_t>(tensor.ndim) != dims.size()) {
      return false;
    }
    int64_t stride = 1;
    for (size_t axis = dims.size(); axis-- > 0; stride *= dims[axis]) {
      if (tensor.shape[axis] != dims[axis]) return false;
      if (tensor.strides && dims[axis] != 1 && tensor.strides[axis] != stride) return false;
    }
    return true;
  }

  PyTypeObject* tensor_type_;
  py::handle is_neg_, is_zero_;
  const DLPackExchangeAPI* api_;
};

}  // namespace torch2jax
