set(VECREDUCE_SANITIZER "" CACHE STRING
  "address: ASan and UBSan, and with Clang the fuzzers. thread: TSan, for threads_test")
if(NOT VECREDUCE_SANITIZER)
  return()
endif()

if(VECREDUCE_SANITIZER STREQUAL "address")
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all -O1)
elseif(VECREDUCE_SANITIZER STREQUAL "thread")
  # gRPC's own locks are invisible to it, so programs that use gRPC drown in false reports. The
  # rest compute little, so kernels get one instruction set.
  set(sanitize -fsanitize=thread -DHWY_COMPILE_ONLY_STATIC)
  # With this macro, protobuf's headers add members that its installed library does not have.
  list(APPEND sanitize -U__SANITIZE_THREAD__)
else()
  message(FATAL_ERROR "VECREDUCE_SANITIZER is '${VECREDUCE_SANITIZER}'; choose address or thread")
endif()
if(CMAKE_BUILD_TYPE STREQUAL "Check")
  string(APPEND CMAKE_CXX_COMPILE_OBJECT " -O0")  # last, so that it overrides any file's own level
endif()
set(VECREDUCE_CUDA OFF CACHE BOOL "Build the CUDA backend" FORCE)
add_compile_options(${sanitize} -g1 -fno-omit-frame-pointer)
add_link_options(${sanitize})
