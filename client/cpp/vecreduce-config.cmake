include(CMakeFindDependencyMacro)

find_dependency(Threads)
find_package(Protobuf CONFIG QUIET)  # Debian and Ubuntu ship no config file
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf MODULE)
endif()
find_dependency(gRPC CONFIG)
find_dependency(absl CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/vecreduce-targets.cmake)
