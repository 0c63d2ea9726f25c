add_executable(soak_test soak_test.cc)
target_link_libraries(soak_test PRIVATE vecreduce_test_support absl::flags absl::flags_parse)
target_compile_options(soak_test PRIVATE -O0)
add_test(NAME soak COMMAND soak_test --calls=4000 --callers=4)
