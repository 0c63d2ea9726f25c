# It needs a GPU, so ctest leaves it out.
add_executable(gpu_fault_test gpu_fault_test.cc bad_kernel.cu)
target_link_libraries(gpu_fault_test PRIVATE vecreduce_service GTest::gtest_main)
target_compile_options(gpu_fault_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
