#include "kernels/core/copy_rows.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/portable.h"
#include "kernels/core/cpu/context.h"

namespace vecreduce::kernels {

void Launch(const CopyRowsArgs& args, cpu::Context& context) {
  if (args.rows == 0 || args.row_bytes == 0) return;
  constexpr int64_t kTileBytes = 1 << 20;
  const int64_t tile_rows = CeilDiv(kTileBytes, args.row_bytes);
  context.Start(CeilDiv(args.rows, tile_rows), [&](int64_t tile, int /*worker*/) {
    const int64_t end = std::min(args.rows, (tile + 1) * tile_rows);
    for (int64_t i = tile * tile_rows; i < end; ++i) {
      const int64_t from = args.from_rows != nullptr ? args.from_rows[i] : i;
      const int64_t to = args.to_rows != nullptr ? args.to_rows[i] : i;
      std::memcpy(args.to + to * args.row_bytes, args.from + from * args.row_bytes, args.row_bytes);
    }
  });
}

}  // namespace vecreduce::kernels
