// Each thread adds its share of the rows to a table of its own, and then the tables are added up.
#include "kernels/group/table.h"

#include <algorithm>
#include <cstdint>

#include "kernels/core/cpu/context.h"
#include "kernels/group/cpu/table_rows.h"

namespace vecreduce::kernels {
namespace {

constexpr int64_t kLeastElementsPerThread = 64 << 10;
constexpr int64_t kTileCells = 8192;
constexpr uint64_t kMarks = ~uint64_t{0} << 32;

void AddCell(const uint64_t* from, int added, int words, uint64_t* to) {
  to[0] = (to[0] | (from[0] & kMarks)) + (from[0] & ~kMarks);
  for (int word = 1; word < added; ++word) to[word] += from[word];
  for (int word = added; word < words; ++word) Unshared::Raise(to[word], from[word]);
}

template <typename T>
void Fill(const Table& table, cpu::Context& context) {
  int exponents[T::kSums];
  std::fill_n(exponents, T::kSums, Table::kNoExponent);
  for (uint32_t i = 0; i < Table::kSamples; ++i) table.Sample<T>(i, exponents);
  for (int sum = 0; sum < T::kSums; ++sum) {
    table.units[sum] = Cell<T>::Window::Around(exponents[sum]).unit;
  }

  const bool weighted = table.summands.weights != nullptr;
  const int stride = Cell<T>::Words(weighted);
  const int64_t size = table.cells() * stride;
  const int64_t rows = table.summands.rows;
  const int64_t affordable = rows * kTableBytesPerRow / (size * int64_t{sizeof(uint64_t)});
  const int64_t tables = std::clamp<int64_t>(
      std::min(affordable, table.elements() / kLeastElementsPerThread), 1, context.pool.threads());
  // Apart by a cache line or more, which threads would otherwise fight over.
  const int64_t spacing = size + 16;
  uint64_t* others = context.runner.Scratch<uint64_t>((tables - 1) * spacing);
  context.Start(tables, [&](int64_t i, int /*worker*/) {
    uint64_t* own = i == 0 ? table.words : others + (i - 1) * spacing;
    if (i > 0) std::fill_n(own, size, 0);
    cpu::AddTableRows(table, rows * i / tables, rows * (i + 1) / tables, own);
  });
  if (tables == 1) return;
  context.Start(CeilDiv(table.cells(), kTileCells), [&](int64_t tile, int /*worker*/) {
    const int64_t end = std::min((tile + 1) * kTileCells, table.cells());
    for (int64_t other = 0; other < tables - 1; ++other) {
      for (int64_t cell = tile * kTileCells; cell < end; ++cell) {
        AddCell(others + other * spacing + cell * stride, Cell<T>::AddedWords(weighted), stride,
                table.words + cell * stride);
      }
    }
  });
}

}  // namespace

void Launch(const FillTable& args, cpu::Context& context) {
  VisitTally(args.table.summands.number, args.table.pass,
             [&]<typename T>(const T& /*type*/) { Fill<T>(args.table, context); });
}

void Launch(const ReadTable& args, cpu::Context& context) {
  const int64_t cells = args.groups * args.table.summands.width;
  VisitTally(args.table.summands.number, args.table.pass, [&]<typename T>(const T& /*type*/) {
    context.Start(CeilDiv(cells, kTileCells), [&](int64_t tile, int /*worker*/) {
      const int64_t end = std::min((tile + 1) * kTileCells, cells);
      for (int64_t cell = tile * kTileCells; cell < end; ++cell) args.Do<T>(cell);
    });
  });
}

}  // namespace vecreduce::kernels
