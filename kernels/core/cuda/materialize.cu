#include <bit>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kernels/core/convert.h"
#include "kernels/core/cuda/context.h"
#include "kernels/core/materialize.h"
#include "kernels/core/transposition.h"
#include "kernels/core/work_list.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kItemsPerThread = 8;
constexpr int kTileItems = kThreads * kItemsPerThread;
static_assert(kTileItems == Transposition::kTileElements);

// Both ends of a copy. An item is an element, or where nothing is converted, as many adjacent
// elements as one aligned load can take.
struct Ends {
  const void* from;
  void* to;
  uint64_t* first_fault;
  DType from_dtype;
  DType to_dtype;
  int word_bytes;  // of an item; 0 to convert
};

struct Gather {
  Ends ends;
  int64_t items;
  const int64_t* take;  // null for the rows in their own order
  int64_t row_items;
  int64_t from_rows;
};

struct Transpose {
  Ends ends;
  Transposition geometry;
};

template <typename Word>
struct Copier {
  using Item = Word;
  const Ends& ends;

  __device__ Item Load(int64_t i) const { return __ldg(static_cast<const Word*>(ends.from) + i); }
  __device__ void Store(int64_t i, Item item) const { static_cast<Word*>(ends.to)[i] = item; }
};

// Not inlined: it holds all 64 conversions.
__device__ __noinline__ uint64_t LoadConverted(const void* from, int64_t i, DType from_dtype,
                                               DType to_dtype, uint64_t* first_fault) {
  uint64_t bits = 0;
  const bool fits = VisitDType(from_dtype, [&](auto from_type) {
    const auto value = static_cast<const decltype(from_type)*>(from)[i];
    return VisitDType(to_dtype, [&](auto converted) {
      const bool converted_well = Convert(value, converted);
      memcpy(&bits, &converted, sizeof(converted));
      return converted_well;
    });
  });
  if (!fits) ReportFault(first_fault, i);
  return bits;
}

struct Converter {
  using Item = uint64_t;  // the converted element, in the low bytes
  const Ends& ends;

  __device__ Item Load(int64_t i) const {
    return LoadConverted(ends.from, i, ends.from_dtype, ends.to_dtype, ends.first_fault);
  }

  __device__ void Store(int64_t i, Item item) const {
    const int size = SizeOf(ends.to_dtype);
    if (size == 8) Copier<uint64_t>{ends}.Store(i, item);
    if (size == 4) Copier<uint32_t>{ends}.Store(i, item);
    if (size == 2) Copier<uint16_t>{ends}.Store(i, item);
    if (size == 1) Copier<uint8_t>{ends}.Store(i, item);
  }
};

// Calls `visit` with the mover for items of up to 8 bytes.
template <typename Visitor>
__device__ void VisitMover(const Ends& ends, Visitor visit) {
  if (ends.word_bytes == 8) return visit(Copier<uint64_t>{ends});
  if (ends.word_bytes == 4) return visit(Copier<uint32_t>{ends});
  if (ends.word_bytes == 2) return visit(Copier<uint16_t>{ends});
  if (ends.word_bytes == 1) return visit(Copier<uint8_t>{ends});
  visit(Converter{ends});
}

// Where each of this thread's items is read from; negative for nowhere.
__device__ void FindSources(const Gather& task, int64_t begin, int count,
                            int64_t (&sources)[kItemsPerThread]) {
  const int64_t width = task.row_items;
  const int64_t first_row = width == 1 ? begin : begin / width;
  const int64_t first_column = begin - first_row * width;
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    const int item = i * kThreads + threadIdx.x;
    // Within a tile 32 bits do for the division, or a comparison does.
    int64_t column = first_column + item;
    const uint32_t rows_on = width == 1 ? item
                             : width >= kTileItems
                                 ? column >= width
                                 : static_cast<uint32_t>(column) / static_cast<uint32_t>(width);
    column -= rows_on * width;
    int64_t row = first_row + rows_on;
    if (task.take != nullptr && item < count) row = __ldg(task.take + row);
    sources[i] = item < count && row >= 0 && row < task.from_rows ? row * width + column : -1;
  }
}

// Indices, then items, then stores: each thread keeps eight scattered reads in flight.
__global__ void __launch_bounds__(kThreads) GatherTiles(WorkList<Gather> tiles) {
  const auto entry = tiles[blockIdx.x];
  const Gather task = entry.task;
  const int64_t begin = entry.number * kTileItems;
  const int count = static_cast<int>(min(task.items - begin, int64_t{kTileItems}));
  int64_t sources[kItemsPerThread];
  FindSources(task, begin, count, sources);

  const auto move = [&](auto mover) {
    using Item = typename decltype(mover)::Item;
    Item items[kItemsPerThread];
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      items[i] = sources[i] >= 0 ? mover.Load(sources[i]) : Item{};
    }
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      const int item = i * kThreads + threadIdx.x;
      if (item < count) mover.Store(begin + item, items[i]);
    }
  };
  if (task.ends.word_bytes == sizeof(uint4)) return move(Copier<uint4>{task.ends});
  VisitMover(task.ends, move);
}

// Reads a tile down its columns and writes it along its rows.
__global__ void __launch_bounds__(kThreads, 4) TransposeTiles(WorkList<Transpose> tiles) {
  // A gap after every 32 items spreads both walks over the banks.
  __shared__ uint64_t shared[kTileItems + kTileItems / 32];
  const auto slot = [](int item) { return item + item / 32; };

  const auto entry = tiles[blockIdx.x];
  const Ends ends = entry.task.ends;
  const Transposition& geometry = entry.task.geometry;
  const Transposition::Tile tile = geometry.TileAt(entry.number);
  const int rows_log2 = geometry.tile_rows_log2();
  const int columns_log2 = geometry.tile_columns_log2();

  // First in the source, then in the destination. Negative outside the matrix.
  int64_t places[kItemsPerThread];
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    const int item = i * kThreads + threadIdx.x;
    const int row = item & ((1 << rows_log2) - 1);
    const int column = item >> rows_log2;
    const bool inside = row < tile.rows && column < tile.columns;
    places[i] = inside ? geometry.SourceOf(tile.column + column) + tile.row + row : -1;
  }
  uint64_t items[kItemsPerThread];
  VisitMover(ends, [&](auto mover) {
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) items[i] = places[i] >= 0 ? mover.Load(places[i]) : 0;
  });
#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) shared[slot(i * kThreads + threadIdx.x)] = items[i];
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kItemsPerThread; ++i) {
    const int item = i * kThreads + threadIdx.x;
    const int row = item >> columns_log2;
    const int column = item & ((1 << columns_log2) - 1);
    const bool inside = row < tile.rows && column < tile.columns;
    places[i] = inside ? geometry.DestinationOf(tile.row + row) + tile.column + column : -1;
    items[i] = shared[slot((column << rows_log2) + row)];
  }
  VisitMover(ends, [&](auto mover) {
#pragma unroll
    for (int i = 0; i < kItemsPerThread; ++i) {
      if (places[i] >= 0) mover.Store(places[i], items[i]);
    }
  });
}

Ends EndsOf(const MaterializeTask& task) {
  const int word_bytes = task.from_dtype == task.to_dtype ? SizeOf(task.to_dtype) : 0;
  return {task.from, task.to, task.first_fault, task.from_dtype, task.to_dtype, word_bytes};
}

Gather GatherOf(const MaterializeTask& task) {
  // A plain copy is a gather of one long row.
  Gather gather = {EndsOf(task), task.elements, task.take, task.elements, 1};
  if (task.take != nullptr) {
    gather.row_items = task.row_elements;
    gather.from_rows = task.from_rows;
  }
  if (const int size = gather.ends.word_bytes; size != 0) {
    const uintptr_t all = reinterpret_cast<uintptr_t>(task.from) |
                          reinterpret_cast<uintptr_t>(task.to) | gather.row_items * size;
    gather.ends.word_bytes = 1 << std::countr_zero(all | sizeof(uint4));
    gather.items /= gather.ends.word_bytes / size;
    gather.row_items /= gather.ends.word_bytes / size;
  }
  return gather;
}

}  // namespace

void Launch(const Materialize& args, cuda::Context& context) {
  std::vector<Gather> gathers;
  std::vector<Transpose> transposes;
  for (const MaterializeTask& task : args.tasks) {
    if (task.elements == 0) continue;
    if (task.rank > 1) {
      transposes.push_back({EndsOf(task), Transposition(task)});
    } else {
      gathers.push_back(GatherOf(task));
    }
  }
  const WorkList<Gather> gather_tiles(
      context.runner, gathers, [](const Gather& task) { return CeilDiv(task.items, kTileItems); });
  const WorkList<Transpose> transpose_tiles(
      context.runner, transposes, [](const Transpose& task) { return task.geometry.tiles(); });
  context.Start(GatherTiles, gather_tiles.items, kThreads, 0, gather_tiles);
  context.Start(TransposeTiles, transpose_tiles.items, kThreads, 0, transpose_tiles);
}

}  // namespace vecreduce::kernels
