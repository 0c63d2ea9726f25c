if(VECREDUCE_CUDA)
  add_executable(bench-search search_bench.cc corpus.cu)
  target_link_libraries(bench-search PRIVATE
    vecreduce_service absl::flags_parse nlohmann_json::nlohmann_json)
endif()
