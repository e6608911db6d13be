// Random numbers that are a pure function of a seed, a draw's number and an element's index.
// `_torch/philox.py` decides which operators they serve.
#pragma once

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "python.h"

namespace torch2jax {

// Philox4x64-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). The key
// is (seed, 0) and the counter (block, draw, 0, 0). `np.random.Philox` gives the same words.
inline std::array<uint64_t, 4> Philox(uint64_t seed, uint64_t draw, uint64_t block) {
  uint64_t a = block, b = draw, c = 0, d = 0, key[] = {seed, 0};
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    const __uint128_t first = __uint128_t{0xD2E7470EE14C6C93} * a;
    const __uint128_t second = __uint128_t{0xCA5A826395121157} * c;
    a = static_cast<uint64_t>(second >> 64) ^ b ^ key[0];
    b = static_cast<uint64_t>(second);
    c = static_cast<uint64_t>(first >> 64) ^ d ^ key[1];
    d = static_cast<uint64_t>(first);
    key[0] += 0x9E3779B97F4A7C15;
    key[1] += 0xBB67AE8584CAA73B;
  }
  return {a, b, c, d};
}

// Each method fills `out`, a contiguous array with one row for each of the `seeds`.
class CounterDraws {
 public:
  // `library` is one of torch's. Large draws use its OpenMP team, as its own kernels do.
  explicit CounterDraws(const std::string& library) {
    if (void* torch = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
      parallel_ = reinterpret_cast<decltype(parallel_)>(dlsym(torch, "GOMP_parallel"));
    }
  }

  void Uniform(py::buffer seeds, uint64_t draw, py::buffer out, double from, double to) const {
    WithFloats(out, [&](auto zero, auto word) {
      using T = decltype(zero);
      const T low = from, high = to, width = high - low;
      Fill<T, decltype(word)>(seeds, draw, out, [=](auto first, auto second) {
        const auto scaled = [=](auto bits) {
          const T value = low + Unit(bits) * width;
          return value < high ? value : low;  // Rounding must not reach the open end.
        };
        return std::pair(scaled(first), scaled(second));
      });
    });
  }

  void Normal(py::buffer seeds, uint64_t draw, py::buffer out, double mean, double deviation) const {
    WithFloats(out, [&](auto zero, auto word) {
      using T = decltype(zero);
      const T shift = mean, scale = deviation;
      Fill<T, decltype(word)>(seeds, draw, out, [=](auto first, auto second) {  // Box and Muller.
        const T radius = scale * std::sqrt(-2 * std::log(OpenUnit(first)));
        const T angle = static_cast<T>(2 * M_PI) * Unit(second);
        return std::pair(shift + radius * std::cos(angle), shift + radius * std::sin(angle));
      });
    });
  }

  void Exponential(py::buffer seeds, uint64_t draw, py::buffer out, double rate) const {
    WithFloats(out, [&](auto zero, auto word) {
      const decltype(zero) scale = -1 / rate;
      Fill<decltype(zero), decltype(word)>(seeds, draw, out, [=](auto first, auto second) {
        return std::pair(scale * std::log(OpenUnit(first)), scale * std::log(OpenUnit(second)));
      });
    });
  }

  void Bernoulli(py::buffer seeds, uint64_t draw, py::buffer out, double p) const {
    const uint64_t below = std::llround(std::ldexp(p, 32));
    Fill<bool, uint32_t>(seeds, draw, out, [=](uint32_t first, uint32_t second) {
      return std::pair(first < below, second < below);
    });
  }

  void Integers(py::buffer seeds, uint64_t draw, py::buffer out, int64_t from, int64_t to) const {
    const __uint128_t range = static_cast<uint64_t>(to) - static_cast<uint64_t>(from);
    const auto scaled = [=](uint64_t bits) {
      return static_cast<int64_t>(from + static_cast<uint64_t>(range * bits >> 64));
    };
    Fill<int64_t, uint64_t>(seeds, draw, out, [=](uint64_t first, uint64_t second) {
      return std::pair(scaled(first), scaled(second));
    });
  }

  // `weights` has the axes (row, distribution, category), and `out` (row, distribution, sample).
  // Returns false if some weights are no distribution.
  bool Multinomial(py::buffer seeds, uint64_t draw, py::buffer out, py::buffer weights,
                   bool replacement) const {
    const Array<uint64_t> keys(seeds);
    const Array<int64_t> samples(out);
    std::atomic<bool> valid = true;
    WithFloats(weights, [&](auto zero, auto) {
      const Array<decltype(zero)> all(weights);
      const size_t each = all.info.shape.at(1), categories = all.info.shape.at(2);
      const size_t count = samples.info.shape.at(2), total = keys.size * each;
      if (all.size != total * categories || samples.size != total * count) Refuse();
      InChunks(total, kChunk / (categories + count) + 1, [&](size_t begin, size_t end) {
        std::vector<double> scratch(categories);
        for (size_t at = begin; at < end; ++at) {
          const auto* own = all.data + at * categories;
          const auto word = [&](size_t words_each, size_t index) {
            const size_t element = at % each * words_each + index;
            return Philox(keys.data[at / each], draw, element / 4)[element % 4];
          };
          double sum = 0;
          bool is_negative = false;
          for (size_t i = 0; i < categories; ++i) {
            is_negative |= own[i] < 0;
            scratch[i] = sum += own[i];
          }
          int64_t* chosen = samples.data + at * count;
          if (is_negative || !(sum > 0) || !std::isfinite(sum)) {
            valid = false;
          } else if (replacement || count == 1) {
            for (size_t i = 0; i < count; ++i) {
              // The point is below `sum`, so it falls in a category whose weight is not zero.
              const double point = std::min(Unit(word(count, i)) * sum, std::nextafter(sum, 0));
              chosen[i] = std::upper_bound(scratch.begin(), scratch.end(), point) - scratch.begin();
            }
          } else {
            // Each category waits for an exponential time, at the rate of its weight.
            for (size_t i = 0; i < categories; ++i) {
              scratch[i] = own[i] / sum / -std::log(OpenUnit(word(categories, i)));
            }
            std::vector<int64_t> order(categories);
            std::iota(order.begin(), order.end(), 0);
            std::partial_sort_copy(order.begin(), order.end(), chosen, chosen + count,
                                   [&](int64_t i, int64_t j) { return scratch[i] > scratch[j]; });
          }
        }
      });
    });
    return valid;
  }

 private:
  static constexpr size_t kChunk = 16384;  // How many elements are worth a thread.

  [[noreturn]] static void Refuse() { throw std::invalid_argument("an array does not fit the draw"); }

  template <typename T>
  struct Array {
    explicit Array(const py::buffer& buffer)
        : info(buffer.request()), data(static_cast<T*>(info.ptr)), size(info.size) {
      if (info.itemsize != sizeof(T) || !PyBuffer_IsContiguous(info.view(), 'C')) Refuse();
    }
    py::buffer_info info;
    T* data;
    size_t size;
  };

  // In [0, 1), with all the bits that the type has near 1.
  static float Unit(uint32_t bits) { return static_cast<int32_t>(bits >> 8) * 0x1p-24f; }
  static double Unit(uint64_t bits) { return static_cast<int64_t>(bits >> 11) * 0x1p-53; }
  // In (0, 1), for a logarithm. Near 0, which makes the tails, it uses every bit.
  static float OpenUnit(uint32_t bits) {
    return std::min((bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  }
  static double OpenUnit(uint64_t bits) {
    return std::min((static_cast<int64_t>(bits >> 1) + 0.5) * 0x1p-63, 1 - 0x1p-53);
  }

  // Calls `body` with a number of the array's type, and a word of as many bits.
  template <typename Body>
  static void WithFloats(const py::buffer& array, Body body) {
    array.request().itemsize == 4 ? body(0.0f, uint32_t{}) : body(0.0, uint64_t{});
  }

  // Element i of a row comes from word i of the row's draw. `make` takes the words in pairs.
  template <typename T, typename Word, typename Make>
  void Fill(const py::buffer& seeds, uint64_t draw, const py::buffer& out, Make make) const {
    constexpr size_t kWords = 32 / sizeof(Word);
    const Array<uint64_t> keys(seeds);
    const Array<T> values(out);
    if (keys.size == 0 || values.size % keys.size) Refuse();
    const size_t each = values.size / keys.size, blocks = (each + kWords - 1) / kWords;
    InChunks(keys.size * blocks, kChunk / kWords, [&](size_t begin, size_t end) {
      size_t row = begin / blocks, block = begin % blocks;
      for (size_t at = begin; at < end; ++at) {
        const std::array<uint64_t, 4> bits = Philox(keys.data[row], draw, block);
        T spare[kWords], *target = values.data + row * each + block * kWords;
        const size_t left = each - block * kWords;
        T* made = left < kWords ? spare : target;
#pragma GCC unroll 4
        for (size_t i = 0; i < kWords; i += 2) {
          const auto pair = kWords == 4 ? make(Word(bits[i]), Word(bits[i + 1]))
                                        : make(Word(bits[i / 2]), Word(bits[i / 2] >> 32));
          made[i] = pair.first, made[i + 1] = pair.second;
        }
        if (left < kWords) std::copy_n(spare, left, target);
        if (++block == blocks) block = 0, ++row;
      }
    });
  }

  // Calls `work(begin, end)` for ranges of up to `chunk` that cover 0 to `count`.
  template <typename Work>
  void InChunks(size_t count, size_t chunk, Work work) const {
    if (count == 0) return;
    if (count <= 2 * chunk) return work(0, count);
    std::atomic<size_t> next = 0;
    std::atomic<bool> out_of_memory = false;
    auto take_chunks = [&] {
      try {
        for (size_t at; (at = next.fetch_add(chunk)) < count;) work(at, std::min(at + chunk, count));
      } catch (const std::bad_alloc&) {  // An exception must not leave OpenMP's threads.
        out_of_memory = true;
      }
    };
    const py::gil_scoped_release release;
    const auto on_thread = [](void* task) { (*static_cast<decltype(take_chunks)*>(task))(); };
    parallel_ ? parallel_(on_thread, &take_chunks, /*all threads*/ 0, 0) : take_chunks();
    if (out_of_memory) throw std::bad_alloc();
  }

  void (*parallel_)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
};

}  // namespace torch2jax
