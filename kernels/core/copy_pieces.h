// Many small copies between device addresses, in one launch.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/context.h"

namespace vecreduce::kernels {

struct CopyPieces {
  // Addresses and sizes are multiples of 4 bytes.
  struct Piece {
    void* to;
    const void* from;
    int64_t bytes;
  };
  std::span<const Piece> pieces;
};

void Launch(const CopyPieces& args, cpu::Context& context);
void Launch(const CopyPieces& args, cuda::Context& context);

}  // namespace vecreduce::kernels
