#include "kernels/core/copy_pieces.h"

#include <cstring>

#include "kernels/core/cpu/context.h"

namespace vecreduce::kernels {

void Launch(const CopyPieces& args, cpu::Context& context) {
  context.Start(1, [&](int64_t /*tile*/, int /*worker*/) {
    for (const CopyPieces::Piece& piece : args.pieces) {
      if (piece.bytes > 0) std::memcpy(piece.to, piece.from, piece.bytes);
    }
  });
}

}  // namespace vecreduce::kernels
