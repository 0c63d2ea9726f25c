add_executable(bench-keys keys_bench.cc local_service.cc)
target_link_libraries(bench-keys PRIVATE vecreduce_codec absl::flags_parse)
