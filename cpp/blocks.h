// Memory for the tensors that the handler makes. With many small ones, malloc is a large part of a
// call's time, so they share chunks.
#pragma once

#include <atomic>
#include <cstddef>
#include <new>

namespace torch2jax {

constexpr size_t kAlignment = 64;

constexpr size_t Aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

class Blocks {
 public:
  struct Block {
    char* start;  // Aligned.
    void* owner;  // For `Free`.
  };

  // Needs the GIL.
  static Block Allocate(size_t bytes) {
    bytes = Aligned(bytes);
    if (bytes > kLargestShared) {
      Chunk* own = NewChunk(bytes);
      return {Start(own), own};
    }
    if (shared_ && shared_->users == 1) used_ = 0;
    if (shared_ == nullptr || used_ + bytes > kChunkBytes) {
      Chunk* fresh = NewChunk(kChunkBytes);
      if (shared_) Free(shared_);
      shared_ = fresh;
      used_ = 0;
    }
    ++shared_->users;
    used_ += bytes;
    return {Start(shared_) + used_ - bytes, shared_};
  }

  // From any thread.
  static void Free(void* owner) {
    if (--static_cast<Chunk*>(owner)->users == 0) ::operator delete(owner);
  }

 private:
  struct Chunk {
    std::atomic<size_t> users{1};
  };

  // A tensor that the user keeps holds on to its whole chunk.
  static constexpr size_t kChunkBytes = 8 * 1024;
  static constexpr size_t kLargestShared = 1024;

  static Chunk* NewChunk(size_t bytes) {
    return new (::operator new(sizeof(Chunk) + kAlignment + bytes)) Chunk;
  }

  static char* Start(Chunk* chunk) {
    return reinterpret_cast<char*>(Aligned(reinterpret_cast<size_t>(chunk + 1)));
  }

  static inline Chunk* shared_ = nullptr;  // Counts as one of its users.
  static inline size_t used_ = 0;
};

}  // namespace torch2jax
