add_executable(bench-keys keys_bench.cc)
target_link_libraries(bench-keys PRIVATE vecreduce_service absl::flags_parse)
