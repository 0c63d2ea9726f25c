// How kernels are called.
//
// A kernel family is a folder of kernels/. Its contracts are structs of plain views, `Args`, and
//
//   void Launch(const Args&, cpu::Context&);   // in cpu/:  returns when the work is done
//   void Launch(const Args&, cuda::Context&);  // in cuda/: only enqueues the work
//
// Pointers in `Args` are device addresses; spans are host memory, read before Launch returns.
// Plans call either through device::Workspace::Launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace vecreduce::kernels {

namespace cpu {
struct Context;  // cpu/context.h
}
namespace cuda {
struct Context;  // cuda/context.h
}

// Every tensor that a kernel is given starts at a multiple of this many bytes.
inline constexpr size_t kTensorAlignment = 16;

// What a kernel may ask of whoever runs it. Memory lasts until the batch ends, or until an
// enclosing device::Workspace::ScratchScope does. Any method may throw device::Error.
class Runner {
 public:
  // Uninitialized device memory, aligned to 256 bytes.
  virtual std::byte* ScratchBytes(size_t bytes) = 0;
  // A device copy of `bytes`, which arrives before the next launch.
  virtual const std::byte* UploadBytes(std::span<const std::byte> bytes) = 0;
  // Sets device bytes, in order with launches.
  virtual void Fill(void* device, uint8_t value, size_t bytes) = 0;
  // Comes right before every launch: sends pending uploads and counts the launch.
  virtual void BeginLaunch() = 0;

  template <typename T>
  T* Scratch(int64_t count) {
    return reinterpret_cast<T*>(ScratchBytes(count * sizeof(T)));
  }

  template <typename T>
  T* ZeroedScratch(int64_t count) {
    T* scratch = Scratch<T>(count);
    Fill(scratch, 0, count * sizeof(T));
    return scratch;
  }

  // `values` is any contiguous container.
  template <typename Container>
  const typename Container::value_type* Upload(const Container& values) {
    return reinterpret_cast<const typename Container::value_type*>(
        UploadBytes(std::as_bytes(std::span(values))));
  }

 protected:
  ~Runner() = default;
};

}  // namespace vecreduce::kernels
