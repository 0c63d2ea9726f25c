add_executable(cpu_bench kernels.cc)
target_link_libraries(cpu_bench PRIVATE vecreduce_engine absl::flags absl::flags_parse)
