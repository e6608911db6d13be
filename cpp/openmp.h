// Torch's own OpenMP runtime, found when the module is imported so that it links none.
#pragma once

#include <dlfcn.h>

#include <string>
#include <type_traits>

namespace torch2jax {

class OpenMp {
 public:
  // `library` is one of torch's, and already loaded.
  explicit OpenMp(const std::string& library) {
    void* torch = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [torch](auto& function, const char* name) {
      void* found = torch ? dlsym(torch, name) : nullptr;
      function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(found);
      return found != nullptr;
    };
    present_ = find(parallel_, "GOMP_parallel") && find(member_, "omp_get_thread_num") &&
               find(members_, "omp_get_num_threads") && find(limit_, "omp_get_max_threads") &&
               find(set_limit_, "omp_set_num_threads");
    // LLVM's and Intel's runtimes would pause every thread's team, not just the caller's.
    void (*not_gnu)();
    if (present_ && !find(not_gnu, "__kmpc_fork_call")) find(pause_, "omp_pause_resource_all");
  }

  // Runs `work(member, members)` on each thread of this thread's team.
  template <typename Work>
  void Parallel(const Work& work) const {
    if (!present_) return work(0, 1);
    auto task = [&] { work(member_(), members_()); };
    parallel_([](void* data) { (*static_cast<decltype(task)*>(data))(); }, &task, 0, 0);
  }

  // Ends the threads of this thread's team. Its next parallel work starts new ones.
  void ReleaseTeam() const {
    if (pause_ == nullptr) return;
    const int limit = limit_();  // Pausing forgets it.
    pause_(/*omp_pause_soft=*/1);
    set_limit_(limit);
  }

 private:
  bool present_;
  void (*parallel_)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
  int (*member_)() = nullptr;
  int (*members_)() = nullptr;
  int (*limit_)() = nullptr;
  void (*set_limit_)(int) = nullptr;
  int (*pause_)(int) = nullptr;
};

}  // namespace torch2jax
