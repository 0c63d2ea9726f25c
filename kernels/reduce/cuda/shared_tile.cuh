// A stretch of consecutive elements on its way through shared memory. It moves in aligned 16-byte
// vectors or more, wherever it starts and ends.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstddef>
#include <cuda/ptx>
#include <type_traits>

#include "kernels/reduce/cuda/plan.h"

namespace vecreduce::kernels::cuda {

// The whole block calls each method.
class SharedTile {
 public:
  // Elements `begin` up to `begin + count` of the task's input, whose `inner` is 1.
  __device__ SharedTile(const PlannedTask& task, std::byte* buffer, uint64_t& barrier,
                        int64_t begin, int count)
      : task_(task), buffer_(buffer), barrier_(barrier), begin_(begin), count_(count) {}

  // Where element `begin` is held.
  __device__ std::byte* elements() const { return buffer_ + Lead(); }

  __device__ void StartLoad() const {
    const int size = SizeOf(task_.dtype);
    const auto* source = static_cast<const std::byte*>(task_.input) + begin_ * size - Lead();
    const int bytes = Lead() + count_ * size;
    // Whole vectors may reach into the next stretch, but not past the tensor's end.
    const int64_t available = Lead() + (task_.rows - begin_) * size;
    const int whole = static_cast<int>(min(int64_t{bytes + 15}, available)) & ~15;
    const int thread = static_cast<int>(threadIdx.x);
    const int gap_factor = task_.gap_factor;
    if (LoadsInBulk()) {
      if (thread == 0) StartBulkLoad(source, whole);
    } else {
#pragma unroll 4
      for (int vector = thread; vector < whole / 16; vector += kBlockThreads) {
        __pipeline_memcpy_async(Vector(vector, gap_factor), source + 16 * vector, 16);
      }
      __pipeline_commit();
      const int64_t ahead = int64_t{task_.prefetch_tiles} * whole;
      if (thread == 0 && ahead > 0 && ahead + whole <= available) Prefetch(source + ahead, whole);
    }
    if (whole + thread < bytes) Vector(whole / 16, gap_factor)[thread] = source[whole + thread];
  }

  // Ends with a barrier. It may be called again.
  __device__ void AwaitLoad() const {
    __pipeline_wait_prior(0);
#if __CUDA_ARCH__ >= 900
    while (LoadsInBulk() && threadIdx.x == 0 &&
           !::cuda::ptx::mbarrier_try_wait_parity(&barrier_, 0)) {
    }
#endif
    __syncthreads();
  }

  // Copies the stretch to its place in `normalized`.
  __device__ void Store() const {
    const int size = SizeOf(task_.dtype);
    auto* target = static_cast<std::byte*>(task_.normalized) + begin_ * size - Lead();
    const int bytes = Lead() + count_ * size;
    const int head = min((Lead() + 15) & ~15, bytes);
    const int tail = max(bytes & ~15, head);
    const int thread = static_cast<int>(threadIdx.x);
    const int gap_factor = task_.gap_factor;
    // Warps keep to whole cache lines. The copy engine would be a little faster, but
    // compute-sanitizer's initcheck does not see what it writes.
    const int first = thread < head / 16 ? thread + kBlockThreads : thread;
#pragma unroll 4
    for (int vector = first; vector < tail / 16; vector += kBlockThreads) {
      reinterpret_cast<uint4*>(target)[vector] =
          *reinterpret_cast<const uint4*>(Vector(vector, gap_factor));
    }
    if (Lead() + thread < head) target[Lead() + thread] = buffer_[Lead() + thread];
    if (tail + thread < bytes) target[tail + thread] = Vector(tail / 16, gap_factor)[thread];
  }

 private:
  // The buffer starts this many bytes before the stretch. Gaps are counted from a vector's start.
  __device__ int Lead() const {
    return task_.gap_factor != 0
               ? 0
               : static_cast<int>(begin_ * SizeOf(task_.dtype) & (kLineBytes - 1));
  }

  __device__ std::byte* Vector(int vector, int gap_factor) const {
    return buffer_ + 16 * Gapped(vector, gap_factor);
  }

  // Whether the card's copy engine loads the stretch, which leaves the threads free. Blocks that
  // wait for each other are a tenth slower with it.
  __device__ bool LoadsInBulk() const {
#if __CUDA_ARCH__ >= 900
    return task_.gap_factor == 0 && task_.long_vectors != LongVectors::kHoldTile;
#else
    return false;
#endif
  }

  __device__ void StartBulkLoad([[maybe_unused]] const std::byte* source,
                                [[maybe_unused]] uint32_t bytes) const {
#if __CUDA_ARCH__ >= 900
    namespace ptx = ::cuda::ptx;
    ptx::mbarrier_init(&barrier_, 1);
    ptx::fence_proxy_async(ptx::space_shared);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier_,
                                   bytes);
    if (bytes == 0) return;
    // On sm_120, a copy to the cluster's space calls into the driver, which sets gigabytes aside.
    using Space =
        std::conditional_t<CUDART_VERSION >= 12080, ptx::space_shared_t, ptx::space_cluster_t>;
    ptx::cp_async_bulk(Space{}, ptx::space_global, buffer_, source, bytes, &barrier_);
#endif
  }

  static __device__ void Prefetch([[maybe_unused]] const std::byte* source,
                                  [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
  }

  const PlannedTask& task_;
  std::byte* buffer_;
  uint64_t& barrier_;
  int64_t begin_;
  int count_;
};

}  // namespace vecreduce::kernels::cuda
