add_executable(vecreduce-demo alike.cc main.cc paragraphs.cc)
target_link_libraries(vecreduce-demo PRIVATE
  vecreduce_client vecreduce_scrape absl::cleanup absl::flags absl::flags_parse absl::str_format)
