// What the Python side must learn after every call, and could not ask for quickly or at all.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "python.h"

namespace torch2jax {

inline uint64_t Mixed(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 29);
}

// For each object, eight bytes that change when it comes to refer to other objects. This runs no
// Python code. The caller must keep the earlier referents alive, or an address could come again.
inline py::bytes Stamps(const py::list& objects) {
  const visitproc visit = [](PyObject* referent, void* hash) {
    auto* so_far = static_cast<uint64_t*>(hash);
    *so_far = Mixed(*so_far, reinterpret_cast<uintptr_t>(referent));
    return 0;
  };
  const Py_ssize_t count = PyList_GET_SIZE(objects.ptr());
  py::object stamps = Checked(PyBytes_FromStringAndSize(nullptr, 8 * count));
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* object = PyList_GET_ITEM(objects.ptr(), i);
    uint64_t hash = 1;
    // Most of a module's tables of hooks are empty, and slow to traverse all the same.
    const bool is_bare = PyDict_CheckExact(object) ||
                         (PyODict_CheckExact(object) && PyDict_GET_SIZE(object) == 0);
    if (PyDict_Check(object) && PyDict_GET_SIZE(object) > 0) {
      // The garbage collector's traversal leaves out keys that are text.
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &value);) {
        hash = Mixed(hash + reinterpret_cast<uintptr_t>(key) * 0xD6E8FEB86659FD93,
                     reinterpret_cast<uintptr_t>(value));
      }
    }
    if (!is_bare && PyObject_IS_GC(object)) {
      Py_TYPE(object)->tp_traverse(object, visit, &hash);
    }
    std::memcpy(PyBytes_AS_STRING(stamps.ptr()) + 8 * i, &hash, 8);
  }
  return py::reinterpret_steal<py::bytes>(stamps.release());
}

// A hash of all of a contiguous buffer, at the speed of memory.
inline uint64_t Checksum(const py::buffer& buffer) {
  constexpr size_t kLanes = 8, kLine = 8 * kLanes;
  const py::buffer_info info = buffer.request();
  const char* start = static_cast<const char*>(info.ptr);
  const size_t bytes = info.size * info.itemsize;
  uint64_t lanes[kLanes] = {}, total = bytes;
  const auto add = [&lanes](const char* from, size_t count) {
    uint64_t words[kLanes] = {};
    std::memcpy(words, from, count);
    for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] = Mixed(lanes[lane] + 1, words[lane]);
  };
  const size_t whole = bytes / kLine * kLine;
  for (size_t at = 0; at < whole; at += kLine) add(start + at, kLine);
  if (bytes > whole) add(start + whole, bytes - whole);
  for (const uint64_t lane : lanes) total = Mixed(total, lane);
  return total;
}

// The autograd nodes that the `last` lead to, up to but without `stops`. Each comes after all that
// it leads to. It asks the nodes as Python would, but a deep model has thousands in every step.
inline py::list NodesBehind(const py::list& last, const py::list& stops) {
  static PyObject* const name = PyUnicode_InternFromString("next_functions");
  struct Visit {
    py::object node;
    py::tuple edges;  // Each is a node or None, and a number.
    size_t done = 0;
  };
  std::unordered_set<PyObject*> seen{Py_None};
  for (const py::handle stop : stops) seen.insert(stop.ptr());
  std::vector<Visit> path;
  const auto enter = [&](PyObject* node) {
    if (!seen.insert(node).second) return;
    path.push_back({py::reinterpret_borrow<py::object>(node), Checked(PyObject_GetAttr(node, name))});
  };
  py::list found;
  for (const py::handle start : last) {
    enter(start.ptr());
    while (!path.empty()) {
      Visit& visit = path.back();
      if (visit.done < visit.edges.size()) {
        enter(PyTuple_GET_ITEM(PyTuple_GET_ITEM(visit.edges.ptr(), visit.done++), 0));
      } else {
        found.append(visit.node);
        path.pop_back();
      }
    }
  }
  return found;
}

// For the `count` floats at `address`: their product with as many weights, and their norm.
inline std::pair<double, double> DotAndNorm(uintptr_t address, uintptr_t weights, size_t count) {
  double dot = 0, squares = 0;
  for (size_t i = 0; i < count; ++i) {
    const double value = reinterpret_cast<const float*>(address)[i];
    dot += value * reinterpret_cast<const float*>(weights)[i];
    squares += value * value;
  }
  return {dot, std::sqrt(squares)};
}

// Notices a RuntimeError with a given message, which is how torch refuses a write to read-only
// memory. The user's code may catch that error and go on down another branch. Torch has no hook for
// it, and a trace function would slow all Python code. So the class's initializer is chained while
// any watch is open, which is only while a call has lent such memory. All of this needs the GIL.
class RefusalWatch {
 public:
  static void SetMessage(const std::string& message) { message_ = new std::string(message); }

  RefusalWatch() {
    if (open_++ > 0) return;
    // From Python 3.13, `tp_vectorcall` is a shortcut that would skip `tp_init`.
    shortcut_ = std::exchange(Type()->tp_vectorcall, nullptr);
    initialize_ = std::exchange(Type()->tp_init, Initialize);
  }
  RefusalWatch(const RefusalWatch&) = delete;
  ~RefusalWatch() { Close(); }

  void Close() {
    if (!std::exchange(is_open_, false) || --open_ > 0) return;
    Type()->tp_vectorcall = shortcut_;
    Type()->tp_init = initialize_;
  }

  bool SawRefusal() const { return refusals_ != refusals_before_; }

 private:
  static PyTypeObject* Type() { return reinterpret_cast<PyTypeObject*>(PyExc_RuntimeError); }

  static int Initialize(PyObject* error, PyObject* args, PyObject* keywords) {
    if (PyTuple_GET_SIZE(args) == 1 && PyUnicode_Check(PyTuple_GET_ITEM(args, 0))) {
      const char* text = PyUnicode_AsUTF8(PyTuple_GET_ITEM(args, 0));
      if (text == nullptr) PyErr_Clear();
      refusals_ += text && std::strstr(text, message_->c_str());
    }
    return initialize_(error, args, keywords);
  }

  static inline const std::string* message_ = nullptr;
  static inline initproc initialize_ = nullptr;
  static inline vectorcallfunc shortcut_ = nullptr;
  static inline uint64_t open_ = 0, refusals_ = 0;
  const uint64_t refusals_before_ = refusals_;
  bool is_open_ = true;
};

// A number that grows whenever a thread starts to run Python, even if that thread has ended since.
// Python numbers its thread states in order, and shows the count only on a new one.
inline uint64_t ThreadsStarted() {
  static uint64_t own = 0;
  PyThreadState* state = PyThreadState_New(PyInterpreterState_Get());
  if (state == nullptr) throw std::bad_alloc();
  const uint64_t number = PyThreadState_GetID(state);
  PyThreadState_Clear(state);
  PyThreadState_Delete(state);
  return number - ++own;
}

}  // namespace torch2jax
