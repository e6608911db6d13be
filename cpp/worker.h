// One thread for the long CPU calls that XLA would spread over its pool.
//
// OpenMP gives every calling thread a team of its own. Once the teams have more threads than there
// are cores, they all sleep between operators instead of spinning, and each operator must wake them.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

#include "openmp.h"
#include "threads.h"

namespace torch2jax {

class Worker {
 public:
  explicit Worker(const OpenMp& openmp) : openmp_(openmp) {}

  // Runs `call` of the program `id` on this thread or on the worker, and waits for it.
  template <typename Call>
  auto Run(uint64_t id, const Call& call) {
    // Programs may share a slot: a wrong guess costs only time.
    std::atomic<uint8_t>& untimed = untimed_calls_[id % untimed_calls_.size()];
    if (const uint8_t left = untimed.load(std::memory_order_relaxed)) {
      untimed.store(left - 1, std::memory_order_relaxed);
      if (left > 1) return call();
      return Timed(untimed, call);
    }
    // Calls on the caller's own thread follow the others, so that they too share the one team.
    const bool from_xla = OnXlaThread();
    if (!from_xla && CoarseSeconds() > follow_until_) return Timed(untimed, call);
    ReleaseOwnTeam();
    decltype(call()) result;
    HandOver([&] { result = Timed(untimed, call); });
    if (from_xla) follow_until_ = CoarseSeconds() + kFollowSeconds;
    return result;
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Handing over takes two wake-ups, about a tenth of this.
  static constexpr auto kLongCall = std::chrono::milliseconds(1);
  static constexpr uint8_t kTimeShortCallsEvery = 32;
  // Starting a team takes about a hundredth of this.
  static constexpr std::chrono::duration<double> kTeamLife{0.1};
  static constexpr double kFollowSeconds = 2;

  template <typename Call>
  static auto Timed(std::atomic<uint8_t>& untimed, const Call& call) {
    const auto start = Clock::now();
    auto result = call();
    untimed = Clock::now() - start < kLongCall ? kTimeShortCallsEvery : 0;
    return result;
  }

  void ReleaseOwnTeam() const {
    static thread_local double next = 0;
    if (CoarseSeconds() < next) return;
    openmp_.ReleaseTeam();
    next = CoarseSeconds() + kTeamLife.count();
  }

  void HandOver(const std::function<void()>& job) {
    const std::lock_guard turn(turn_);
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

  const OpenMp& openmp_;
  // For each program, how many calls are still taken to be short. At first none is.
  std::array<std::atomic<uint8_t>, 4096> untimed_calls_{};
  std::atomic<double> follow_until_{0};
  std::mutex turn_, mutex_;
  std::condition_variable posted_, done_;
  const std::function<void()>* job_ = nullptr;
  bool started_ = false;
};

}  // namespace torch2jax
