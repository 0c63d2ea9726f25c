#include "kernels/core/copy_pieces.h"
#include "kernels/core/cuda/context.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) CopyPiecesKernel(const CopyPieces::Piece* pieces) {
  const CopyPieces::Piece piece = pieces[blockIdx.x];
  auto* __restrict__ to = static_cast<uint32_t*>(piece.to);
  const auto* __restrict__ from = static_cast<const uint32_t*>(piece.from);
  for (int64_t i = threadIdx.x; i < piece.bytes / 4; i += kThreads) to[i] = from[i];
}

}  // namespace

void Launch(const CopyPieces& args, cuda::Context& context) {
  if (args.pieces.empty()) return;
  context.Start(CopyPiecesKernel, args.pieces.size(), kThreads, 0,
                context.runner.Upload(args.pieces));
}

}  // namespace vecreduce::kernels
