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
#include <cstring>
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
      FillEach<T, decltype(word)>(seeds, draw, out, [=](auto bits) {
        const T value = low + Unit(bits) * width;
        return value < high ? value : low;  // Rounding must not reach the open end.
      });
    });
  }

  void Normal(py::buffer seeds, uint64_t draw, py::buffer out, double mean, double deviation) const {
    WithFloats(out, [&](auto zero, auto word) {
      using T = decltype(zero);
      const T shift = mean, scale = deviation;
      Fill<T, decltype(word)>(seeds, draw, out, [=](const auto* words, T* values) {
        BoxMuller(words, values, shift, scale);
      });
    });
  }

  void Exponential(py::buffer seeds, uint64_t draw, py::buffer out, double rate) const {
    WithFloats(out, [&](auto zero, auto word) {
      const decltype(zero) scale = -1 / rate;
      FillEach<decltype(zero), decltype(word)>(
          seeds, draw, out, [=](auto bits) { return scale * std::log(OpenUnit(bits)); });
    });
  }

  void Bernoulli(py::buffer seeds, uint64_t draw, py::buffer out, double p) const {
    const uint64_t below = std::llround(std::ldexp(p, 32));
    FillEach<bool, uint32_t>(seeds, draw, out, [=](uint32_t bits) { return bits < below; });
  }

  void Integers(py::buffer seeds, uint64_t draw, py::buffer out, int64_t from, int64_t to) const {
    const uint64_t range = static_cast<uint64_t>(to) - static_cast<uint64_t>(from);
    FillEach<int64_t, uint64_t>(seeds, draw, out, [=](uint64_t bits) {
      return static_cast<int64_t>(from + static_cast<uint64_t>(__uint128_t{range} * bits >> 64));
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
  static constexpr size_t kTile = 64;      // How many blocks are made in one go.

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

  // Each pair of words gives a radius and an angle, and so two normal numbers.
  static void BoxMuller(const uint64_t* words, double* values, double shift, double scale) {
    for (size_t i = 0; i < 4; i += 2) {
      const double radius = scale * std::sqrt(-2 * std::log(OpenUnit(words[i])));
      const double angle = 2 * M_PI * Unit(words[i + 1]);
      values[i] = shift + radius * std::cos(angle);
      values[i + 1] = shift + radius * std::sin(angle);
    }
  }

  // The same for four pairs at once. With the C library's functions, a large draw took three times
  // as long as torch's. These series are exact to a float's last bit or two.
  static void BoxMuller(const uint32_t* words, float* values, float shift, float scale) {
    using Floats = float __attribute__((vector_size(16)));
    using Ints = int32_t __attribute__((vector_size(16)));
    const Floats unit = {OpenUnit(words[0]), OpenUnit(words[2]), OpenUnit(words[4]), OpenUnit(words[6])};
    const auto turns = [&](size_t i) { return static_cast<int32_t>(words[i] >> 8); };
    const Ints turn = {turns(1), turns(3), turns(5), turns(7)};  // A whole one is 2^24.

    // unit = 2^exponent * m, with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh(s).
    const Ints exponent = (Ints(unit) - 0x3F3504F3) >> 23;
    const Floats m = Floats(Ints(unit) - exponent * (1 << 23)), s = (m - 1) / (m + 1), ss = s * s;
    const Floats atanh = s + s * ss * (1.f / 3 + ss * (1.f / 5 + ss * (1.f / 7 + ss * (1.f / 9))));
    const Floats squared = -4 * atanh - float(2 * M_LN2) * __builtin_convertvector(exponent, Floats);

    // The angle is a number of quarter turns, and x, which is at most an eighth of one.
    const Ints quarters = (turn + (1 << 21)) >> 22;
    const Floats x = __builtin_convertvector(turn - (quarters << 22), Floats) * float(M_PI / (1 << 23));
    const Floats xx = x * x;
    const Floats sin = x + x * xx * (-1.f / 6 + xx * (1.f / 120 + xx * (-1.f / 5040 + xx * (1.f / 362880))));
    const Floats cos = 1 + xx * (-1.f / 2 + xx * (1.f / 24 + xx * (-1.f / 720 + xx * (1.f / 40320))));
    const Ints is_odd = (quarters & 1) != 0, is_opposite = (quarters & 2) != 0;
    const Floats across = is_odd ? -sin : cos, up = is_odd ? cos : sin;

    Floats radius = {std::sqrt(squared[0]), std::sqrt(squared[1]), std::sqrt(squared[2]), std::sqrt(squared[3])};
    radius = (is_opposite ? -radius : radius) * scale;
    const Floats first = shift + radius * across, second = shift + radius * up;
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) values[2 * i] = first[i], values[2 * i + 1] = second[i];
  }

  // Calls `body` with a number of the array's type, and a word of as many bits.
  template <typename Body>
  static void WithFloats(const py::buffer& array, Body body) {
    array.request().itemsize == 4 ? body(0.0f, uint32_t{}) : body(0.0, uint64_t{});
  }

  // Element i of a row is `make` of word i of the row's draw.
  template <typename T, typename Word, typename Make>
  void FillEach(const py::buffer& seeds, uint64_t draw, const py::buffer& out, Make make) const {
    Fill<T, Word>(seeds, draw, out, [=](const Word* words, T* values) {
#pragma GCC unroll 8
      for (size_t i = 0; i < 32 / sizeof(Word); ++i) values[i] = make(words[i]);
    });
  }

  // `make` turns the words of one block into as many elements.
  template <typename T, typename Word, typename Make>
  void Fill(const py::buffer& seeds, uint64_t draw, const py::buffer& out, Make make) const {
    constexpr size_t kWords = 32 / sizeof(Word);
    const Array<uint64_t> keys(seeds);
    const Array<T> values(out);
    if (keys.size == 0 || values.size % keys.size) Refuse();
    const size_t each = values.size / keys.size, blocks = (each + kWords - 1) / kWords;
    InChunks(keys.size * blocks, kChunk / kWords, [&](size_t begin, size_t end) {
      // With the words of many blocks made first, the processor overlaps the work on several.
      Word words[kTile * kWords];
      for (size_t at = begin; at < end;) {
        const size_t row = at / blocks, first = at % blocks;
        const size_t tile = std::min({kTile, blocks - first, end - at});
        for (size_t i = 0; i < tile; ++i) {
          const std::array<uint64_t, 4> bits = Philox(keys.data[row], draw, first + i);
#pragma GCC unroll 4
          for (size_t j = 0; j < 4; ++j) std::memcpy(words + i * kWords + j * kWords / 4, &bits[j], 8);
        }
        T* target = values.data + row * each + first * kWords;
        const size_t count = std::min(tile * kWords, each - first * kWords);
        T made[kTile * kWords];
        for (size_t i = 0; i < count; i += kWords) make(words + i, made + i);
        std::copy_n(made, count, target);
        at += tile;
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
