// Turns conditions on the rows of tables into bitmaps. Any number of them take one launch.
//
// A condition is a flat list of steps, each of which narrows the rows that still match. A thread
// carries 32 rows through the list at once, as the bits of a word, which pays for reading the
// steps.
#pragma once

#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/core/rank.h"
#include "kernels/core/work_list.h"

namespace vecreduce::kernels {

// How many kOpen steps may be waiting for their kClose.
inline constexpr int kMaxFilterDepth = 64;

// What a value is compared as. An interval of values is one of keys, which may wrap around. NaN
// lies in no interval of numbers, and -0 is 0.
VR_HOST_DEVICE uint64_t FilterKey(double value) { return RankKey(value, /*smallest=*/true); }
VR_HOST_DEVICE uint64_t FilterKey(int64_t value) { return static_cast<uint64_t>(value); }
VR_HOST_DEVICE uint32_t FilterKey(int32_t value) { return static_cast<uint32_t>(value); }
VR_HOST_DEVICE uint32_t FilterKey(uint8_t value) { return value; }

struct FilterStep {
  enum class Kind : uint8_t {
    // Tests of each row's value.
    kNever,
    kInterval,  // its key is from `first` to `first + extent`
    kListed,    // its key is one of the `extent` rising words from word `first` on
    kMarked,    // as an INT32 code, it has its bit set in the words from word `first` on
    kContains,  // it is the INT64 end of a list in `items`, with a code that is so listed
    // Between these, rows that pass all the steps are dropped and the others kept.
    kOpen,
    kClose,
  };

  Kind kind = Kind::kNever;
  bool negated = false;         // of a test: it keeps the rows that fail
  DType dtype = DType::kInt64;  // of `values`: also FLOAT64, INT32 or UINT8
  const void* values = nullptr;
  const uint8_t* present = nullptr;  // optional: rows where it is 0 fail the test
  const int32_t* items = nullptr;
  uint64_t first = 0;
  uint64_t extent = 0;

  bool operator==(const FilterStep&) const = default;
};

// The rows first, first + kStride and so on, which are the bits of a word from the lowest up.
template <int kStride>
struct RowWord {
  int64_t first;
  int count;  // fewer than 32 at a table's end

  VR_HOST_DEVICE static RowWord Within(int64_t first, int64_t rows) {
    const int64_t count = CeilDiv(rows - first, kStride);
    return {first, count < 0 ? 0 : static_cast<int>(count < 32 ? count : 32)};
  }

  VR_HOST_DEVICE uint32_t all() const { return count == 32 ? ~0U : (1U << count) - 1; }

  // For a quick test of a value: it is made for every row, without a branch.
  template <typename Value, typename Test>
  VR_HOST_DEVICE uint32_t Each(const Value* values, const Test& test) const {
    if (count < 32) return Among(all(), [&](int64_t row) { return test(values[row]); });
    const Value* own = values + first;
    uint32_t bits = 0;
#ifdef __CUDA_ARCH__
#pragma unroll
#elif !defined(__CUDACC__)
#pragma GCC unroll 32
#endif
    for (int i = 0; i < 32; ++i) bits |= test(own[i * kStride]) ? 1U << i : 0U;
    return bits;
  }

  // For a slow test of a row: it is made only for those of `wanted`.
  template <typename Test>
  VR_HOST_DEVICE uint32_t Among(uint32_t wanted, const Test& test) const {
    uint32_t bits = 0;
    for (int i = 0; i < count; ++i) {
      if ((wanted >> i & 1) != 0 && test(first + i * kStride)) bits |= 1U << i;
    }
    return bits;
  }
};

struct FilterTask {
  // A row is live if its entry in `died` is greater than `version`, or if `died` is null.
  const int64_t* died = nullptr;
  int64_t version = 0;
  int64_t rows = 0;

  const FilterStep* steps = nullptr;
  int64_t step_count = 0;
  const uint64_t* words = nullptr;  // for the steps

  // Written whole: a bit for each live row that passes the steps, and then zeros.
  uint32_t* bitmap = nullptr;
  int64_t bitmap_words = 0;

  VR_HOST_DEVICE bool HasLiveRowsOf(const FilterTask& other) const {
    return died == other.died && version == other.version && rows == other.rows;
  }

  template <int kStride>
  VR_HOST_DEVICE uint32_t Live(int64_t first) const {
    const auto word = RowWord<kStride>::Within(first, rows);
    if (died == nullptr) return word.all();
    return word.Each(died, [now = version](const int64_t& death) {
#ifdef __CUDA_ARCH__
      return death > now;
#else
      return __atomic_load_n(&death, __ATOMIC_RELAXED) > now;  // later writes may be storing theirs
#endif
    });
  }

  // Those of `live` that pass the steps.
  template <int kStride>
  VR_HOST_DEVICE uint32_t Matching(int64_t first, uint32_t live) const {
    const auto word = RowWord<kStride>::Within(first, rows);
    uint32_t outer[kMaxFilterDepth];
    int depth = 0;
    uint32_t kept = live;
    for (int64_t i = 0; i < step_count; ++i) {
      const FilterStep step = steps[i];
      if (step.kind == FilterStep::Kind::kOpen) {
        outer[depth++] = kept;
      } else if (step.kind == FilterStep::Kind::kClose) {
        kept = outer[--depth] & ~kept;
      } else if (kept != 0) {
        uint32_t passed = Passing(step, word, kept);
        if (step.present != nullptr) {
          passed &= word.Each(step.present, [](uint8_t present) { return present != 0; });
        }
        kept &= step.negated ? ~passed : passed;
      }
    }
    return kept;
  }

 private:
  // The bits outside `wanted` may be anything.
  template <int kStride>
  VR_HOST_DEVICE uint32_t Passing(const FilterStep& step, RowWord<kStride> word,
                                  uint32_t wanted) const {
    if (step.kind == FilterStep::Kind::kNever) return 0;
    if (step.kind == FilterStep::Kind::kMarked) {
      return word.Among(wanted, [&](int64_t row) {
        const int32_t code = static_cast<const int32_t*>(step.values)[row];
        return (words[step.first + code / 64] >> code % 64 & 1) != 0;
      });
    }
    if (step.kind == FilterStep::Kind::kContains) {
      return word.Among(wanted, [&](int64_t row) {
        const auto* ends = static_cast<const int64_t*>(step.values);
        for (int64_t item = row == 0 ? 0 : ends[row - 1]; item < ends[row]; ++item) {
          if (Lists(step, FilterKey(step.items[item]))) return true;
        }
        return false;
      });
    }
    if (step.dtype == DType::kInt32) return Compare<int32_t>(step, word, wanted);
    if (step.dtype == DType::kInt64) return Compare<int64_t>(step, word, wanted);
    if (step.dtype == DType::kFloat64) return Compare<double>(step, word, wanted);
    return Compare<uint8_t>(step, word, wanted);
  }

  template <typename Value, int kStride>
  VR_HOST_DEVICE uint32_t Compare(const FilterStep& step, RowWord<kStride> word,
                                  uint32_t wanted) const {
    using Key = decltype(FilterKey(Value{}));
    const auto* values = static_cast<const Value*>(step.values);
    if (step.kind == FilterStep::Kind::kInterval) {
      const auto low = static_cast<Key>(step.first);
      const auto span = static_cast<Key>(step.extent);
      return word.Each(values, [=](Value value) { return FilterKey(value) - low <= span; });
    }
    return word.Among(wanted, [&](int64_t row) { return Lists(step, FilterKey(values[row])); });
  }

  VR_HOST_DEVICE bool Lists(const FilterStep& step, uint64_t key) const {
    const uint64_t* list = words + step.first;
    const auto last = static_cast<int64_t>(step.extent) - 1;
    return list[CountWhile(last, [&](int64_t i) { return list[i] < key; })] == key;
  }
};

// It is quickest if tasks of one table are neighbours, and so are those of one version. Each piece
// of a column is then read from memory once, and from a cache for the other tasks.
struct FilterRows {
  std::span<const FilterTask> tasks;
};

void Launch(const FilterRows& args, cpu::Context& context);
void Launch(const FilterRows& args, cuda::Context& context);

}  // namespace vecreduce::kernels
