if(VECREDUCE_CUDA)
  add_executable(bench-segmented segmented_bench.cc device_helpers.cu)
  target_link_libraries(bench-segmented PRIVATE
    vecreduce_engine absl::flags_parse nlohmann_json::nlohmann_json)
endif()
