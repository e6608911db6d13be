// Copies between XLA's and torch's CPU memory, all of a call's at once.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "openmp.h"

namespace torch2jax {

// To contiguous memory, from one run of contiguous bytes for each index of `axes`.
struct Copy {
  struct Axis {
    size_t size, step;
  };

  char* to;
  const char* from;
  size_t run;
  std::vector<Axis> axes = {};  // The fastest first.

  size_t Bytes() const {
    size_t bytes = run;
    for (const Axis& axis : axes) bytes *= axis.size;
    return bytes;
  }
};

class Copies {
 public:
  // A small copy is made now, and any other by `Finish`.
  void Add(Copy copy) {
    if (!copy.axes.empty() || copy.run >= kDeferredBytes) {
      pending_bytes_ += copy.Bytes();
      pending_.push_back(std::move(copy));
    } else if (copy.run > 0) {
      std::memcpy(copy.to, copy.from, copy.run);
    }
  }

  // Needs the GIL, and lets go of it for large copies.
  void Finish(const OpenMp& openmp) const {
    if (pending_bytes_ < kParallelBytes) {
      for (const Copy& copy : pending_) CopyShare(copy, 0, 1);
      return;
    }
    const pybind11::gil_scoped_release unlocked;
    openmp.Parallel([this](size_t member, size_t members) {
      for (const Copy& copy : pending_) CopyShare(copy, member, members);
      FinishStreaming();
    });
  }

 private:
  static constexpr size_t kLine = 64;
  static constexpr size_t kDeferredBytes = 16 * 1024;
  static constexpr size_t kParallelBytes = 512 * 1024;
  // A copy this large will not stay in the cache, so it need not first read what it overwrites.
  static constexpr size_t kStreamBytes = 8 * 1024 * 1024;

  static void CopyShare(const Copy& copy, size_t member, size_t members) {
    const size_t bytes = copy.Bytes();
    const size_t share = (bytes / members / kLine + 1) * kLine;
    const size_t end = std::min((member + 1) * share, bytes);
    for (size_t at = member * share; at < end;) {
      size_t index = at / copy.run, skipped = at % copy.run;
      const char* from = copy.from;
      // Only the fastest axis is walked without dividing.
      const Copy::Axis fastest = copy.axes.empty() ? Copy::Axis{1, 0} : copy.axes[0];
      const size_t left = fastest.size - index % fastest.size;
      for (const Copy::Axis& axis : copy.axes) {
        from += index % axis.size * axis.step;
        index /= axis.size;
      }
      for (size_t run = 0; run < left && at < end; ++run, skipped = 0) {
        const char* source = from + run * fastest.step + skipped;
        const size_t length = std::min(copy.run - skipped, end - at);
        if (bytes < kStreamBytes || !TryStream(copy.to + at, source, length)) {
          std::memcpy(copy.to + at, source, length);
        }
        at += length;
      }
    }
  }

#if defined(__x86_64__)
  static bool TryStream(char* to, const char* from, size_t bytes) {
    if (reinterpret_cast<uintptr_t>(to) % kLine || !__builtin_cpu_supports("avx")) return false;
    const size_t whole = bytes / kLine * kLine;
    StreamLines(to, from, whole);
    if (whole < bytes) std::memcpy(to + whole, from + whole, bytes - whole);
    return true;
  }

  __attribute__((target("avx"))) static void StreamLines(char* to, const char* from, size_t bytes) {
    for (size_t at = 0; at < bytes; at += sizeof(__m256i)) {
      const __m256i part = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at));
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), part);
    }
  }

  static void FinishStreaming() { _mm_sfence(); }
#else
  static bool TryStream(char*, const char*, size_t) { return false; }
  static void FinishStreaming() {}
#endif

  std::vector<Copy> pending_;
  size_t pending_bytes_ = 0;
};

}  // namespace torch2jax
