# The Python programs here make their messages from this, and so need no generated code.
set(protoset ${PROJECT_BINARY_DIR}/vecreduce.protoset)
set(protos ${PROJECT_SOURCE_DIR}/proto)
add_custom_command(
  OUTPUT ${protoset}
  COMMAND protobuf::protoc -I ${protos} --include_imports --descriptor_set_out=${protoset}
          vecreduce/v1/reduction.proto
  DEPENDS ${protos}/vecreduce/v1/reduction.proto ${protos}/vecreduce/v1/tensor.proto)
add_custom_target(vecreduce_protoset ALL DEPENDS ${protoset})

add_executable(null_server null_server.cc)
target_link_libraries(null_server PRIVATE
  vecreduce_server vecreduce_proto absl::flags absl::flags_parse)
