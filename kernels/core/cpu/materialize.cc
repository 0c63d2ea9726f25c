#include "kernels/core/materialize.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kernels/core/convert.h"
#include "kernels/core/cpu/context.h"
#include "kernels/core/transposition.h"
#include "kernels/core/work_list.h"

namespace vecreduce::kernels {
namespace {

constexpr int64_t kTileElements = 1 << 15;
constexpr int64_t kTranspositionsPerTile = kTileElements / Transposition::kTileElements;
// Rows of a gather lie anywhere, so each is asked for this many rows early.
constexpr int64_t kPrefetchRows = 16;

// Returns the first position that did not fit, or `count`.
template <typename To, typename From>
int64_t ConvertRun(const std::byte* from, std::byte* to, int64_t count) {
  int64_t first_fault = count;
  for (int64_t i = 0; i < count; ++i) {
    From value;
    To converted;
    std::memcpy(&value, from + i * sizeof(From), sizeof(From));
    if (!Convert(value, converted) && first_fault == count) first_fault = i;
    std::memcpy(to + i * sizeof(To), &converted, sizeof(To));
  }
  return first_fault;
}

// Calls `visit` with an unsigned integer of `bytes` bytes.
template <typename Visitor>
void VisitWord(int bytes, Visitor visit) {
  if (bytes == 1) return visit(uint8_t{});
  if (bytes == 2) return visit(uint16_t{});
  if (bytes == 4) return visit(uint32_t{});
  visit(uint64_t{});
}

// A task, ready to run any of its tiles.
class Mover {
 public:
  explicit Mover(const MaterializeTask& task)
      : task_(task),
        from_(static_cast<const std::byte*>(task.from)),
        to_(static_cast<std::byte*>(task.to)),
        from_size_(SizeOf(task.from_dtype)),
        to_size_(SizeOf(task.to_dtype)) {
    if (task.from_dtype != task.to_dtype) {
      convert_ = VisitDType(task.from_dtype, [&]<typename From>(From) {
        return VisitDType(task.to_dtype, []<typename To>(To) { return &ConvertRun<To, From>; });
      });
    }
    if (transposes()) transposition_ = Transposition(task);
  }

  int64_t tiles() const {
    return transposes() ? CeilDiv(transposition_.tiles(), kTranspositionsPerTile)
                        : CeilDiv(task_.elements, kTileElements);
  }

  void Run(int64_t tile) const {
    if (transposes()) {
      const int64_t end = std::min((tile + 1) * kTranspositionsPerTile, transposition_.tiles());
      for (int64_t i = tile * kTranspositionsPerTile; i < end; ++i) {
        VisitWord(from_size_,
                  [&](auto word) { Transpose<sizeof(word)>(transposition_.TileAt(i)); });
      }
      return;
    }
    const int64_t begin = tile * kTileElements;
    const int64_t end = std::min(begin + kTileElements, task_.elements);
    if (task_.take == nullptr) return Move(begin, begin, end - begin);
    if (task_.row_elements > 1 || convert_ != nullptr) return GatherRows(begin, end);
    VisitWord(from_size_, [&]<typename Word>(Word) { GatherElements<Word>(begin, end); });
  }

 private:
  bool transposes() const { return task_.rank > 1 && task_.elements > 0; }
  bool HasRow(int64_t row) const { return row >= 0 && row < task_.from_rows; }

  void Prefetch(int64_t row) const {
    if (HasRow(row)) __builtin_prefetch(from_ + row * task_.row_elements * from_size_);
  }

  void Move(int64_t source, int64_t destination, int64_t count) const {
    const std::byte* from = from_ + source * from_size_;
    std::byte* to = to_ + destination * to_size_;
    if (convert_ == nullptr) {
      std::memcpy(to, from, count * to_size_);
    } else if (const int64_t fault = convert_(from, to, count); fault < count) {
      ReportFault(task_.first_fault, source + fault);
    }
  }

  template <typename Word>
  void GatherElements(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      if (i + kPrefetchRows < end) Prefetch(task_.take[i + kPrefetchRows]);
      const int64_t row = task_.take[i];
      Word word = 0;
      if (HasRow(row)) std::memcpy(&word, from_ + row * sizeof(Word), sizeof(Word));
      std::memcpy(to_ + i * sizeof(Word), &word, sizeof(Word));
    }
  }

  // The first and the last row may be partial.
  void GatherRows(int64_t begin, int64_t end) const {
    const int64_t width = task_.row_elements;
    const int64_t last_row = (end - 1) / width;
    int64_t column = begin % width;
    for (int64_t row = begin / width; row <= last_row; ++row, column = 0) {
      if (row + kPrefetchRows <= last_row) Prefetch(task_.take[row + kPrefetchRows]);
      const int64_t destination = row * width + column;
      const int64_t count = std::min(width - column, end - destination);
      if (HasRow(task_.take[row])) {
        Move(task_.take[row] * width + column, destination, count);
      } else {
        std::memset(to_ + destination * to_size_, 0, count * to_size_);
      }
    }
  }

  template <size_t kSize>
  void Transpose(const Transposition::Tile& tile) const {
    std::array<int64_t, Transposition::kTileElements> sources;
    std::array<std::byte, Transposition::kTileElements * kSize> unconverted;
    for (int c = 0; c < tile.columns; ++c) {
      sources[c] = transposition_.SourceOf(tile.column + c) + tile.row;
    }
    for (int r = 0; r < tile.rows; ++r) {
      std::byte* to = to_ + (transposition_.DestinationOf(tile.row + r) + tile.column) * to_size_;
      std::byte* run = convert_ == nullptr ? to : unconverted.data();
      for (int c = 0; c < tile.columns; ++c) {
        std::memcpy(run + c * kSize, from_ + (sources[c] + r) * kSize, kSize);
      }
      if (convert_ == nullptr) continue;
      if (const int64_t fault = convert_(run, to, tile.columns); fault < tile.columns) {
        ReportFault(task_.first_fault, sources[fault] + r);
      }
    }
  }

  MaterializeTask task_;
  const std::byte* from_;
  std::byte* to_;
  int from_size_;
  int to_size_;
  int64_t (*convert_)(const std::byte*, std::byte*, int64_t) = nullptr;
  Transposition transposition_;
};

}  // namespace

void Launch(const Materialize& args, cpu::Context& context) {
  const std::vector<Mover> movers(args.tasks.begin(), args.tasks.end());
  const WorkList<Mover> tiles(context.runner, movers,
                              [](const Mover& mover) { return mover.tiles(); });
  if (tiles.items == 0) return;
  context.Start(tiles.items, [&](int64_t item, int /*worker*/) {
    const auto [mover, tile] = tiles[item];
    mover.Run(tile);
  });
}

void MaterializeOnHost(const MaterializeTask& task) {
  const Mover mover(task);
  for (int64_t tile = 0; tile < mover.tiles(); ++tile) mover.Run(tile);
}

}  // namespace vecreduce::kernels
