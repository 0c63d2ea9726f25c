set(messages)
set(stubs)
file(GLOB protos CONFIGURE_DEPENDS vecreduce/v1/*.proto)
foreach(proto IN LISTS protos)
  cmake_path(GET proto STEM name)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/vecreduce/v1/${name})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR}
            --cpp_out=${CMAKE_CURRENT_BINARY_DIR} --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            vecreduce/v1/${name}.proto
    DEPENDS ${protos})
  list(APPEND messages ${stem}.pb.cc)
  list(APPEND stubs ${stem}.grpc.pb.cc)
endforeach()

add_library(vecreduce_messages STATIC ${messages})
target_include_directories(vecreduce_messages SYSTEM PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}> $<INSTALL_INTERFACE:include>)
target_link_libraries(vecreduce_messages PUBLIC gRPC::grpc++ protobuf::libprotobuf)
target_compile_options(vecreduce_messages PRIVATE -w)

# With gRPC's stubs, which are slow to compile. Only clients use them: the server has its own table.
add_library(vecreduce_proto STATIC ${stubs})
target_link_libraries(vecreduce_proto PUBLIC vecreduce_messages)
target_compile_options(vecreduce_proto PRIVATE -w)
