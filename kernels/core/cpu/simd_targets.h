// The instruction sets that the CPU kernels are compiled for, one of which is chosen at run time:
// AVX-512, AVX2 or NEON, and portable code for any other processor. Each costs a compilation of
// every inner loop. Include this before any Highway header.
#pragma once

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
