// One thread for the long CPU calls that XLA would spread over its pool.
//
// OpenMP gives every calling thread a team of its own. Once the teams have more threads than there
// are cores, they all sleep between operators instead of spinning, and each operator must wake them.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>

#include "threads.h"

namespace torch2jax {

// Torch's own OpenMP runtime, looked up at import so that the handler links none.
class OpenMp {
 public:
  // `library` is one of torch's, and already loaded.
  explicit OpenMp(const std::string& library) {
    void* torch = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    // LLVM's and Intel's runtimes would pause every thread's team, not just the caller's.
    if (torch == nullptr || dlsym(torch, "__kmpc_fork_call")) return;
    limit_ = reinterpret_cast<int (*)()>(dlsym(torch, "omp_get_max_threads"));
    set_limit_ = reinterpret_cast<void (*)(int)>(dlsym(torch, "omp_set_num_threads"));
    pause_ = reinterpret_cast<int (*)(int)>(dlsym(torch, "omp_pause_resource_all"));
  }

  // Ends the threads of this thread's team. Its next parallel work starts new ones.
  void ReleaseTeam() const {
    if (!limit_ || !set_limit_ || !pause_) return;
    const int limit = limit_();  // Pausing forgets it.
    pause_(/*omp_pause_soft=*/1);
    set_limit_(limit);
  }

 private:
  int (*limit_)() = nullptr;
  void (*set_limit_)(int) = nullptr;
  int (*pause_)(int) = nullptr;
};

class Worker {
 public:
  explicit Worker(const std::string& torch_library) : openmp_(torch_library) {}

  // Runs `call` of the program `id` on this thread or on the worker, and waits for it.
  template <typename Call>
  auto Run(uint64_t id, const Call& call) {
    // Programs may share a slot: a wrong guess costs only time.
    Pace& pace = paces_[id % paces_.size()];
    const uint8_t last = pace.load(std::memory_order_relaxed);
    if (last > kShort) {
      pace.store(last - 1, std::memory_order_relaxed);
      return call();
    }
    if (last == kShort) return Timed(pace, call);
    // Calls on the caller's own thread follow the others, so that they too share the one team.
    // Only there does Ctrl-C interrupt a call, which matters more for one that may be very long.
    const bool from_xla = OnXlaThread();
    const bool moves = from_xla || (last == kLong && CoarseSeconds() < follow_until_);
    if (!moves || getpid() != process_) return Timed(pace, call);  // A fork has no worker.
    ReleaseOwnTeam();
    decltype(call()) result;
    HandOver([&] { result = Timed(pace, call); });
    if (from_xla) follow_until_ = CoarseSeconds() + kFollowSeconds;
    return result;
  }

  // This thread is about to wait for XLA. The team that tracing or the user's own torch code has
  // left on it would slow the worker's, though no call may ever come to this thread.
  void BeforeWaiting() const {
    if (CoarseSeconds() < follow_until_ && getpid() == process_) ReleaseOwnTeam();
  }

  // XLA is about to want every core for long, and this thread's idle team would spin on them.
  void GiveWayToXla() const {
    if (getpid() == process_) openmp_.ReleaseTeam();
  }

 private:
  using Clock = std::chrono::steady_clock;
  // How long a program's last timed call took. Above `kShort`, it counts down to the next timing.
  using Pace = std::atomic<uint8_t>;
  enum : uint8_t { kUnknownOrVeryLong, kLong, kShort, kJustTimedShort = kShort + 32 };
  // Handing over takes two wake-ups, about a tenth of this.
  static constexpr auto kLongCall = std::chrono::milliseconds(1);
  static constexpr auto kVeryLongCall = std::chrono::seconds(1);
  // Starting a team takes about a hundredth of this.
  static constexpr std::chrono::duration<double> kTeamLife{0.1};
  static constexpr double kFollowSeconds = 2;

  template <typename Call>
  static auto Timed(Pace& pace, const Call& call) {
    const auto start = Clock::now();
    auto result = call();
    const auto took = Clock::now() - start;
    pace = took < kLongCall ? kJustTimedShort : took < kVeryLongCall ? kLong : kUnknownOrVeryLong;
    return result;
  }

  void ReleaseOwnTeam() const {
    static thread_local double next = 0;
    if (CoarseSeconds() < next) return;
    openmp_.ReleaseTeam();
    next = CoarseSeconds() + kTeamLife.count();
  }

  void HandOver(const std::function<void()>& job) {
    // The call that has the worker may be waiting for this one's result, in `j2t`.
    const std::unique_lock turn(turn_, std::chrono::system_clock::now() + kVeryLongCall);
    if (!turn.owns_lock()) return job();
    std::unique_lock lock(mutex_);
    try {
      if (!started_) std::thread([this] { Serve(); }).detach();
    } catch (const std::system_error&) {  // The process may have no more threads.
      return job();
    }
    started_ = true;
    job_ = &job;
    lock.unlock();
    posted_.notify_one();
    lock.lock();
    done_.wait(lock, [this] { return job_ == nullptr; });
  }

  void Serve() {
    const auto has_job = [this] { return job_ != nullptr; };
    while (true) {
      std::unique_lock lock(mutex_);
      if (!posted_.wait_for(lock, kTeamLife, has_job)) {
        // An idle team would slow the torch code that the user runs outside the bridge.
        if (const Admission admission; admission.granted) openmp_.ReleaseTeam();
        posted_.wait(lock, has_job);
      }
      lock.unlock();
      (*job_)();
      lock.lock();
      job_ = nullptr;
      lock.unlock();
      done_.notify_one();
    }
  }

  const OpenMp openmp_;
  const pid_t process_ = getpid();
  std::array<Pace, 4096> paces_{};
  std::atomic<double> follow_until_{0};
  std::timed_mutex turn_;
  std::mutex mutex_;
  std::condition_variable posted_, done_;
  const std::function<void()>* job_ = nullptr;
  bool started_ = false;
};

}  // namespace torch2jax
