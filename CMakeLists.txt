cmake_minimum_required(VERSION 3.25)
project(vecreduce VERSION 0.1.0 LANGUAGES C CXX)

option(VECREDUCE_SERVER "Build the server; without it, only the client library and its tools" ON)
option(VECREDUCE_TOOLS "Build the load generator and the demo, which need libcurl" ON)
option(VECREDUCE_TESTS "Build the tests and benchmarks" ON)
option(VECREDUCE_PRECOMPILE "Precompile the libraries' headers" OFF)

include(cmake/Compilers.cmake)
include(cmake/Sanitizers.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(proto)
add_subdirectory(client)
if(VECREDUCE_TOOLS OR (VECREDUCE_SERVER AND VECREDUCE_TESTS))  # the tests run them
  add_subdirectory(tools/load)
  add_subdirectory(examples/demo)
endif()
if(VECREDUCE_SERVER)
  add_subdirectory(kernels)
  add_subdirectory(server)
  if(VECREDUCE_TESTS)
    enable_testing()
    add_subdirectory(tests)
    add_subdirectory(bench)
  endif()
endif()

include(cmake/Precompile.cmake)
