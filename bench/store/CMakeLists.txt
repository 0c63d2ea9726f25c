add_executable(bench-store main.cc fill.cc writes.cc)
target_link_libraries(bench-store PRIVATE
  vecreduce_service absl::flags absl::flags_parse nlohmann_json::nlohmann_json)
