// XLA buffers as torch tensors and back, through DLPack's C exchange table.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <new>
#include <stdexcept>
#include <vector>

#include "blocks.h"
#include "copies.h"
#include "shortcut.h"
#include "xla/ffi/api/ffi.h"

namespace torch2jax {

namespace ffi = xla::ffi;
namespace py = pybind11;

// Up to this size, copying a CPU input is cheaper than checking what torch did with it.
constexpr size_t kCopyLimit = 64 * 1024;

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

  // A tensor on the buffer's memory or, with `copy`, on memory of its own that `copy` fills.
  py::object ToTensor(const ffi::AnyBuffer& buffer, DLDevice device, Copies* copy) const {
    const DLDataType dtype = ToDLPack(buffer.element_type());
    const auto dims = buffer.dimensions();
    const size_t rank = dims.size();
    const size_t bytes = copy ? buffer.size_bytes() : 0;
    // One allocation holds the header, the shape, the strides and the copy.
    const size_t header = Aligned(sizeof(DLManagedTensorVersioned) + 2 * rank * sizeof(int64_t));
    const auto [block, owner] = Blocks::Allocate(header + bytes);

    auto* managed = new (block) DLManagedTensorVersioned{};
    auto* shape = reinterpret_cast<int64_t*>(managed + 1);
    int64_t* strides = shape + rank;
    int64_t stride = 1;
    for (size_t axis = rank; axis-- > 0;) {
      shape[axis] = dims[axis];
      strides[axis] = stride;
      stride *= std::max<int64_t>(dims[axis], 1);
    }
    void* data = buffer.untyped_data();
    if (copy) {
      char* start = block + header;
      copy->Add({start, static_cast<const char*>(data), bytes});
      data = start;
    }
    managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed->manager_ctx = owner;
    managed->deleter = [](DLManagedTensorVersioned* self) { Blocks::Free(self->manager_ctx); };
    managed->dl_tensor = {data, device, static_cast<int32_t>(rank), dtype, shape, strides, 0};

    void* tensor = nullptr;
    if (api_->managed_tensor_to_py_object_no_sync(managed, &tensor) != 0) {
      throw py::error_already_set();
    }
    return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
  }

  // Has `copies` write `value` to a CPU buffer, if that takes no more than moving runs of bytes.
  bool TryWrite(py::handle value, const ffi::AnyBuffer& buffer, Copies& copies) const {
    const DLDataType dtype = ToDLPack(buffer.element_type());
    return TryWrite(value, static_cast<char*>(buffer.untyped_data()), dtype, buffer.dimensions(), copies);
  }

  // The same, to a contiguous CPU tensor.
  bool TryWrite(py::handle value, py::handle output, Copies& copies) const {
    DLTensor target;
    if (!Describe(output, target)) return false;
    const std::vector<int64_t> shape(target.shape, target.shape + target.ndim);
    return TryWrite(value, Start(target), target.dtype, shape, copies);
  }

 private:
  // Shorter runs are left to torch, which transposes in blocks.
  static constexpr size_t kLeastRun = 128;
  static constexpr uintptr_t kLargestOffset = uintptr_t{1} << 44;

  static bool Is(py::handle question, py::handle value) {
    return Invoke(question, value).ptr() != Py_False;
  }

  static char* Start(const DLTensor& tensor) {
    return static_cast<char*>(tensor.data) + tensor.byte_offset;
  }

  bool Describe(py::handle value, DLTensor& tensor) const {
    if (Py_TYPE(value.ptr()) != tensor_type_) return false;
    if (api_->dltensor_from_py_object_no_sync(value.ptr(), &tensor) != 0) {
      PyErr_Clear();
      return false;
    }
    return tensor.data != nullptr && tensor.device.device_type == kDLCPU;
  }

  bool TryWrite(py::handle value, char* target, DLDataType dtype, ffi::Span<const int64_t> dims,
                Copies& copies) const {
    DLTensor tensor;
    // DLPack drops torch's conjugate and negative bits, so those go through `copy_`.
    if (dtype.code == kDLComplex || !Describe(value, tensor) || tensor.dtype.code != dtype.code ||
        tensor.dtype.bits != dtype.bits || tensor.dtype.lanes != 1 ||
        static_cast<size_t>(tensor.ndim) != dims.size()) {
      return false;
    }
    const size_t item = dtype.bits / 8;
    Copy copy{target, Start(tensor), item};
    size_t step = item;
    for (size_t axis = dims.size(); axis-- > 0;) {
      if (tensor.shape[axis] != dims[axis]) return false;
      const size_t size = dims[axis], from_step = tensor.strides ? tensor.strides[axis] * item : step;
      if (size == 1 || (copy.axes.empty() && from_step == step)) {
        copy.run *= size;
      } else {
        copy.axes.push_back({size, from_step});
      }
      step *= size;
    }
    if (!copy.axes.empty() && copy.run < kLeastRun) return false;
    // A view of a tensor without memory has its offset for an address.
    const bool may_lack_memory = reinterpret_cast<uintptr_t>(copy.from) < kLargestOffset;
    if (Is(is_neg_, value) || (may_lack_memory && Is(is_zero_, value))) return false;
    copies.Add(std::move(copy));
    return true;
  }

  PyTypeObject* tensor_type_;
  py::handle is_neg_, is_zero_;
  const DLPackExchangeAPI* api_;
};

}  // namespace torch2jax
