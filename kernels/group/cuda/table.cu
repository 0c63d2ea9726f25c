// Each block keeps the low halves of the table's words in shared memory, and adds them to the table
// when it ends. A small table is kept several times over, so that the lanes of a warp seldom meet.
// Of a table that is too large, each place in shared memory goes to the first cell that asks for
// it, which is likely to be a frequent one; the other cells are updated in device memory.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/core/cuda/context.h"
#include "kernels/group/cuda/atomics.cuh"
#include "kernels/group/table.h"

namespace vecreduce::kernels {
namespace {

using cuda::Atomic;

constexpr unsigned kAllLanes = 0xffff'ffffU;
constexpr int kLanes = 32;
constexpr int kThreads = 1024;
constexpr int kLeastElementsPerBlock = 8 * kThreads;
constexpr int kStaticSharedBytes = 1024;
constexpr int kReadThreads = 256;
constexpr uint32_t kNoCell = ~0U;

// How a block uses its shared memory.
struct Layout {
  uint32_t places;
  int copy_bits;  // a cell has 2^this places
  bool claimed;   // there are fewer places than cells
};

template <typename T, bool kWeighted>
struct BlockTable {
  using Words = Cell<T>;
  using Key = typename T::Key;
  static constexpr int kExtremes = T::kHasExtremes ? 2 : 0;

  static int BytesPerPlace(bool claimed) {
    return kExtremes * sizeof(Key) + (Words::AddedWords(kWeighted) + claimed) * sizeof(int32_t);
  }

  const Table& table;
  const Layout layout;
  Key* const extremes;     // [kExtremes, places]
  int32_t* const narrow;   // [added words, places]
  uint32_t* const owners;  // [places], if claimed: one more than the cell's number

  __device__ BlockTable(const Table& of, Layout with, void* shared)
      : table(of),
        layout(with),
        extremes(static_cast<Key*>(shared)),
        narrow(reinterpret_cast<int32_t*>(extremes + kExtremes * layout.places)),
        owners(reinterpret_cast<uint32_t*>(narrow + Words::AddedWords(kWeighted) * layout.places)) {
  }

  __device__ uint64_t* WordsOf(uint32_t cell) const {
    return table.words + uint64_t{cell} * Words::Words(kWeighted);
  }

  __device__ void Clear() const {
    auto* const end = owners + (layout.claimed ? layout.places : 0);
    for (auto* word = reinterpret_cast<uint32_t*>(extremes) + threadIdx.x; word < end;
         word += kThreads) {
      *word = 0;
    }
  }

  __device__ bool Claim(uint32_t place, uint32_t cell) const {
    uint32_t owner = static_cast<volatile uint32_t&>(owners[place]);
    if (owner == 0) owner = atomicCAS(owners + place, 0, cell + 1);
    return owner == 0 || owner == cell + 1;
  }

  __device__ void AddNear(uint32_t place, uint32_t cell, const Key* keys,
                          const int32_t (&amounts)[Words::kMaxAddedWords]) const {
    atomicAdd(narrow + place, amounts[0]);  // a count cannot wrap
    int32_t wrapped[Words::kMaxAddedWords];
    int32_t any = 0;
#pragma unroll
    for (int word = 1; word < Words::AddedWords(kWeighted); ++word) {
      any |= wrapped[word] = cuda::AddNarrow(narrow[word * layout.places + place], amounts[word]);
    }
    if (any < 0) [[unlikely]] {
#pragma unroll
      for (int word = 1; word < Words::AddedWords(kWeighted); ++word) {
        if (wrapped[word] < 0)
          Atomic::Add(WordsOf(cell)[word], cuda::LostByWrapping(amounts[word]));
      }
    }
    if (amounts[0] == 0) return;
    for (int i = 0; i < kExtremes; ++i) Atomic::Raise(extremes[i * layout.places + place], keys[i]);
  }

  // For the whole warp. Four lanes at a time update neighbouring words of one lane's cell, which
  // the cache then does in one step.
  __device__ void AddFar(uint32_t cell, const Key* keys,
                         const int32_t (&amounts)[Words::kMaxAddedWords]) const {
    const int lane = static_cast<int>(threadIdx.x) % kLanes;
#pragma unroll 1
    for (int from = lane / 4; from < kLanes; from += kLanes / 4) {
      const uint32_t their_cell = __shfl_sync(kAllLanes, cell, from);
#pragma unroll
      for (int first = 0; first < Words::kMaxAddedWords; first += 4) {
        int64_t amount = 0;
#pragma unroll
        for (int word = first; word < first + 4 && word < Words::kMaxAddedWords; ++word) {
          const int32_t theirs = __shfl_sync(kAllLanes, amounts[word], from);
          if (word % 4 == lane % 4) amount = theirs;
        }
        if (their_cell == kNoCell || amount == 0) continue;
        Atomic::Add(WordsOf(their_cell)[first + lane % 4], amount);
      }
    }
    if (cell == kNoCell || amounts[0] == 0) return;
    for (int i = 0; i < kExtremes; ++i) {
      Atomic::Raise(WordsOf(cell)[Words::AddedWords(kWeighted) + i], keys[i]);
    }
  }

  __device__ void Flush() const {
    const uint32_t added = Words::AddedWords(kWeighted);
    const uint32_t words = Words::Words(kWeighted);
    const uint32_t copies = 1U << layout.copy_bits;
    for (uint32_t i = threadIdx.x; i < (layout.places >> layout.copy_bits) * words; i += kThreads) {
      const uint32_t word = i % words;
      const uint32_t first = i / words << layout.copy_bits;
      uint64_t total = 0;
      for (uint32_t copy = 0; copy < copies; ++copy) {
        const uint32_t place = first + ((copy + threadIdx.x) & (copies - 1));  // spares the banks
        if (word < added) {
          total += static_cast<int64_t>(narrow[word * layout.places + place]);
        } else {
          total = max(total, uint64_t{extremes[(word - added) * layout.places + place]});
        }
      }
      if (total == 0) continue;
      uint64_t& to = WordsOf(layout.claimed ? owners[first] - 1 : i / words)[word];
      if (word < added) {
        Atomic::Add(to, total);
      } else {
        Atomic::Raise(to, total);
      }
    }
  }
};

// Every block takes the same sample, which costs less than a launch for it.
template <typename T>
__device__ void ChooseWindows(const Table& table, typename Cell<T>::Window (&windows)[T::kSums]) {
  constexpr int kBias = -Table::kNoExponent;
  __shared__ uint32_t greatest[T::kSums];
  if (threadIdx.x < T::kSums) greatest[threadIdx.x] = 0;
  __syncthreads();
  int exponents[T::kSums];
  for (int& exponent : exponents) exponent = -kBias;
  if constexpr (!T::kWhole) {
#pragma unroll
    for (int i = 0; i < Table::kSamples / kThreads; ++i) {
      table.Sample<T>(i * kThreads + threadIdx.x, exponents);
    }
  }
  for (int sum = 0; sum < T::kSums; ++sum) atomicMax(greatest + sum, exponents[sum] + kBias);
  __syncthreads();
  for (int sum = 0; sum < T::kSums; ++sum) {
    windows[sum] = Cell<T>::Window::Around(static_cast<int>(greatest[sum]) - kBias);
    if (blockIdx.x == 0 && threadIdx.x == 0) table.units[sum] = windows[sum].unit;
  }
}

// Loads a thread's next elements, which lie kThreads apart. Past the end, or for a key that has no
// slot, the cell is kNoCell.
template <bool kWeighted, int kAtOnce, typename Number>
__device__ void Load(const Table& table, uint32_t first, uint32_t (&cells)[kAtOnce],
                     Number (&values)[kAtOnce], Number (&weights)[kAtOnce]) {
  const Summands& summands = table.summands;
  const auto last = static_cast<uint32_t>(table.elements() - 1);
  const auto width = static_cast<uint32_t>(summands.width);
  const auto element = [&](int i) { return min(first + i * kThreads, last); };
  uint32_t rows[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) rows[i] = element(i);
  if (width > 1) {
#pragma unroll
    for (uint32_t& row : rows) row /= width;
  }
  const auto column = [&](int i) { return element(i) - rows[i] * width; };
  int64_t keys[kAtOnce];
  VisitKeys(table.keys, [&](const auto* data) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) keys[i] = __ldcs(data + rows[i]);
  });
  VisitValues<Number>(summands, [&]<typename Stored>(const Stored* stored) {
    Stored loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) loaded[i] = stored[element(i)];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = Cast<Number>(loaded[i]);
  });
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    weights[i] = kWeighted ? summands.WeightAt<Number>(rows[i], column(i)) : 1;
  }
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    const uint64_t slot = table.SlotOf(keys[i]);
    const bool stray = slot >= static_cast<uint64_t>(table.slots);
    if (stray) Report(table.verdict->stray_key);
    const bool counts = !stray && first + i * kThreads <= last;
    cells[i] = counts ? static_cast<uint32_t>(slot) * width + column(i) : kNoCell;
  }
}

template <typename T, bool kWeighted>
__global__ void __launch_bounds__(kThreads, 1) Fill(const Table table, const Layout layout) {
  using Number = typename T::Number;
  constexpr int kAtOnce = !kWeighted && sizeof(Number) == 4 ? 8 : 4;
  extern __shared__ uint64_t shared[];
  const BlockTable<T, kWeighted> block(table, layout, shared);
  block.Clear();
  typename Cell<T>::Window windows[T::kSums];
  ChooseWindows<T>(table, windows);

  const uint32_t copy = threadIdx.x & ((1U << layout.copy_bits) - 1);
  for (uint32_t first = blockIdx.x * kAtOnce * kThreads; first < table.elements();
       first += gridDim.x * kAtOnce * kThreads) {
    uint32_t cells[kAtOnce];
    Number values[kAtOnce];
    Number weights[kAtOnce];
    Load<kWeighted>(table, first + threadIdx.x, cells, values, weights);
    Center<typename T::Real> centers[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (T::kPass != Pass::kSpread || cells[i] == kNoCell) continue;
      centers[i] = static_cast<const Center<typename T::Real>*>(table.centers)[cells[i]];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      uint32_t cell = cells[i];
      typename T::Entry entry = {};
      int32_t amounts[Cell<T>::kMaxAddedWords] = {};
      if (cell != kNoCell) {
        entry = T::EntryOf(values[i], weights[i], centers[i], table.summands.skip_nan);
        if (const uint64_t marks = Cell<T>::Encode(entry, windows, kWeighted, amounts)) {
          auto* const word = cuda::Word(*block.WordsOf(cell));
          // Looking first spares nearly every thread the atomic. A stale look only lacks marks.
          if ((~*word & marks << 32) != 0) atomicOr(word, marks << 32);
        }
        const uint32_t place =
            layout.claimed ? cell % layout.places : (cell << layout.copy_bits) + copy;
        if (!layout.claimed || block.Claim(place, cell)) {
          block.AddNear(place, cell, entry.extremes, amounts);
          cell = kNoCell;
        }
      }
      if (layout.claimed) block.AddFar(cell, entry.extremes, amounts);
    }
  }
  __syncthreads();
  block.Flush();
}

template <typename T>
__global__ void __launch_bounds__(kReadThreads) Read(const ReadTable args, uint32_t cells) {
  const uint32_t cell = blockIdx.x * kReadThreads + threadIdx.x;
  if (cell < cells) args.Do<T>(cell);
}

template <typename T, bool kWeighted>
void StartFill(const Table& table, cuda::Context& context) {
  const int64_t blocks =
      std::min<int64_t>(CeilDiv(table.elements(), kLeastElementsPerBlock), context.multiprocessors);
  const auto room = [&](bool claimed) {
    return (context.max_shared_bytes - kStaticSharedBytes) /
           BlockTable<T, kWeighted>::BytesPerPlace(claimed);
  };
  Layout layout = {.claimed = table.cells() > room(false)};
  // Copies cost the time to clear and to flush them.
  const int64_t wanted = std::min<int64_t>(room(false), table.elements() / blocks / 4);
  while (1 << layout.copy_bits < kLanes && table.cells() << (layout.copy_bits + 1) <= wanted) {
    ++layout.copy_bits;
  }
  layout.places = layout.claimed ? room(true) : table.cells() << layout.copy_bits;
  context.Start(Fill<T, kWeighted>, static_cast<unsigned>(blocks), kThreads,
                layout.places * BlockTable<T, kWeighted>::BytesPerPlace(layout.claimed), table,
                layout);
}

}  // namespace

void Launch(const FillTable& args, cuda::Context& context) {
  const Table& table = args.table;
  VisitTally(table.summands.number, table.pass, [&]<typename T>(const T& /*type*/) {
    if (table.summands.weights != nullptr) return StartFill<T, T::kMayWeigh>(table, context);
    StartFill<T, false>(table, context);
  });
}

void Launch(const ReadTable& args, cuda::Context& context) {
  const auto cells = static_cast<uint32_t>(args.groups * args.table.summands.width);
  VisitTally(args.table.summands.number, args.table.pass, [&]<typename T>(const T& /*type*/) {
    context.Start(Read<T>, static_cast<unsigned>(CeilDiv(cells, kReadThreads)), kReadThreads, 0,
                  args, cells);
  });
}

}  // namespace vecreduce::kernels
