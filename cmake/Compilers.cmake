# The CPU kernels use __builtin_shufflevector, from GCC 12, and lambdas capture structured bindings,
# from Clang 16.
if(VECREDUCE_SERVER AND (
    CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12 OR
    CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16))
  message(FATAL_ERROR "The server needs GCC 12 or Clang 16, or later, and ${CMAKE_CXX_COMPILER} is "
    "version ${CMAKE_CXX_COMPILER_VERSION}. Name another in CXX, and use a new build folder.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# The build type Check is for CI, where compiling takes far longer than testing. It optimizes only the
# targets that link to `always_optimized`.
set(CMAKE_CXX_FLAGS_CHECK "-DNDEBUG")
set(CMAKE_CUDA_FLAGS_CHECK "-DNDEBUG")
# A library sets this too, but later. The flags would then change between CMake's first run and its
# second, and everything would be compiled again.
set(THREADS_PREFER_PTHREAD_FLAG ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# For code that the tests spend their time in, or whose bits an optimizer could change.
add_library(always_optimized INTERFACE)
if(CMAKE_BUILD_TYPE STREQUAL "Check")
  target_compile_options(always_optimized INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-O2>)
endif()

# A compiler that fuses a multiply and an add on one path and not on another changes the last bit
# of an answer. Fusing is off everywhere, and kernels write their FMAs out.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xcompiler=-ffp-contract=off>")
