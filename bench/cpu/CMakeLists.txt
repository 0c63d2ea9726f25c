add_executable(bench-cpu kernels.cc)
target_link_libraries(bench-cpu PRIVATE vecreduce_engine absl::flags absl::flags_parse)
