// What nvcc declares and Clang's own CUDA headers lack. Only clang-tidy reads this.
#pragma once

template <typename T>
__device__ void __stcs(T* to, T value);  // NOLINT(bugprone-reserved-identifier)
