# Everything below gRPC. It links no protobuf, so that it can run under ThreadSanitizer.
file(GLOB engine_sources CONFIGURE_DEPENDS
  batch/*.cc device/*.cc engine/*.cc metrics/*.cc ops/*.cc store/*.cc)
if(NOT VECREDUCE_CUDA)
  list(FILTER engine_sources EXCLUDE REGEX "/cuda_[^/]*$")
endif()
add_library(vecreduce_engine STATIC ${engine_sources})
target_link_libraries(vecreduce_engine PUBLIC
  vecreduce_kernels absl::cleanup absl::flat_hash_map absl::inlined_vector absl::statusor
  absl::str_format absl::strings absl::time prometheus-cpp::pull spdlog::spdlog SQLite::SQLite3)

file(GLOB server_sources CONFIGURE_DEPENDS *.cc rpc/*.cc)
list(FILTER server_sources EXCLUDE REGEX "/(main|flags|program)\\.cc$")
add_library(vecreduce_server STATIC ${server_sources})
target_link_libraries(vecreduce_server PUBLIC vecreduce_engine vecreduce_proto)
