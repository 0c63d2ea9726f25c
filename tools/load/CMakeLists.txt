find_package(CURL REQUIRED)
add_library(vecreduce_scrape STATIC scrape.cc)
target_include_directories(vecreduce_scrape PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(vecreduce_scrape PUBLIC absl::statusor PRIVATE absl::strings CURL::libcurl)

add_executable(vecreduce-load
  driver.cc main.cc report.cc link.cc workload.cc)
target_link_libraries(vecreduce-load PRIVATE
  vecreduce_client vecreduce_scrape absl::cleanup absl::flags absl::flags_parse absl::str_format
  absl::synchronization)
install(TARGETS vecreduce-load COMPONENT load)
