file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
add_library(vecreduce_test_support STATIC ${support_sources})
target_link_libraries(vecreduce_test_support PUBLIC
  vecreduce_server $<TARGET_NAME_IF_EXISTS:vecreduce_client> GTest::gmock
  nlohmann_json::nlohmann_json PRIVATE always_optimized)

# Builds NAME_test from the folder NAME. Tests marked _SLOW are left out of ctest's run.
function(add_test_program name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cc)
  if(NOT sources)
    return()
  endif()
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock_main)
  # Optimizing GoogleTest's macros takes longer than running the tests.
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_filter=-*_SLOW*
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

add_test_program(unit vecreduce_service)
add_test_program(conformance vecreduce_test_support)
add_test_program(process vecreduce_test_support)

# The part of unit_test that is about threads, which is all that ThreadSanitizer's build needs.
if(VECREDUCE_SANITIZER STREQUAL "thread")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS unit/server/*.cc)
  list(FILTER sources EXCLUDE REGEX "/ops/|/(host_limits|npy|plain_memory|queues)_test.cc$")
  add_executable(threads_test ${sources})
  target_link_libraries(threads_test PRIVATE vecreduce_service GTest::gmock_main)
endif()

add_subdirectory(soak)
if(VECREDUCE_CUDA)
  add_subdirectory(gpu_fault)
endif()
if(VECREDUCE_SANITIZER STREQUAL "address" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_subdirectory(fuzz)
endif()

add_executable(faulty_server programs/faulty_server.cc)
target_link_libraries(faulty_server PRIVATE vecreduce_program)
if(VECREDUCE_CUDA)
  target_sources(faulty_server PRIVATE programs/faulting_kernel.cu)
  target_compile_definitions(faulty_server PRIVATE VECREDUCE_FAULTING_KERNEL)
endif()
add_dependencies(process_test faulty_server vecreduce-server)
add_dependencies(process_test vecreduce-load vecreduce-demo)

# A sanitized library cannot be linked into a user's plain program.
if(NOT VECREDUCE_SANITIZER)
  add_test(NAME package COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/run.sh ${PROJECT_BINARY_DIR}
           "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}" -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
           "-DCMAKE_EXE_LINKER_FLAGS=${CMAKE_EXE_LINKER_FLAGS}")
endif()
