add_executable(store_bench main.cc fill.cc writes.cc)
target_link_libraries(store_bench PRIVATE
  vecreduce_engine absl::flags absl::flags_parse nlohmann_json::nlohmann_json)
