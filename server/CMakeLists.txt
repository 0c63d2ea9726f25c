# Jobs and all below them: no protobuf.
file(GLOB engine_sources CONFIGURE_DEPENDS
  batch/*.cc device/*.cc engine/*.cc metrics/*.cc ops/*/*.cc plan/*.cc store/*.cc store/*/*.cc
  table/*.cc)
list(FILTER engine_sources EXCLUDE REGEX "/decode.cc$")
if(NOT VECREDUCE_CUDA)
  list(FILTER engine_sources EXCLUDE REGEX "/cuda_[^/]*$")
endif()
add_library(vecreduce_engine STATIC ${engine_sources})
target_link_libraries(vecreduce_engine PUBLIC
  vecreduce_kernels absl::cleanup absl::flat_hash_map absl::inlined_vector absl::statusor
  absl::str_format absl::strings absl::time prometheus-cpp::pull spdlog::spdlog SQLite::SQLite3
  PostgreSQL::PostgreSQL ZLIB::ZLIB)
set_source_files_properties(device/device.cc device/cuda_driver.cc PROPERTIES COMPILE_DEFINITIONS
  "VECREDUCE_OLDEST_CARD=${oldest_card};VECREDUCE_WHY_NO_CUDA=\"${why_no_cuda}\"")

# The whole service: protobuf, but no gRPC, so that it can run under ThreadSanitizer.
find_package(OpenSSL REQUIRED)
file(GLOB service_sources CONFIGURE_DEPENDS api/*.cc http/codec.cc http/exchange.cc
  ops/*/decode.cc service/*.cc)
add_library(vecreduce_service STATIC ${service_sources})
target_link_libraries(vecreduce_service PUBLIC vecreduce_engine vecreduce_messages OpenSSL::Crypto)
set_source_files_properties(service/service.cc PROPERTIES
  COMPILE_DEFINITIONS VECREDUCE_VERSION="${PROJECT_VERSION}")

file(GLOB server_sources CONFIGURE_DEPENDS grpc/*.cc http/listener.cc http/tls.cc
  program/preflight.cc program/server.cc shard/*.cc)
add_library(vecreduce_server STATIC ${server_sources})
target_link_libraries(vecreduce_server PUBLIC
  vecreduce_service absl::flat_hash_set absl::synchronization gRPC::grpc++_reflection OpenSSL::SSL
  GnuTLS::GnuTLS ${MICROHTTPD_LIBRARY})
target_include_directories(vecreduce_server SYSTEM PRIVATE ${MICROHTTPD_INCLUDE_DIR})

add_library(vecreduce_program STATIC
  program/flags.cc program/logging.cc program/probe.cc program/program.cc)
target_link_libraries(vecreduce_program PUBLIC vecreduce_server absl::flags absl::flags_parse
  PRIVATE hwy::hwy)
if(gRPC_VERSION VERSION_GREATER_EQUAL 1.65)  # from there on, gRPC logs through Abseil
  target_compile_definitions(vecreduce_program PRIVATE VECREDUCE_ABSL_LOG)
  target_link_libraries(vecreduce_program PRIVATE
    absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()

add_executable(vecreduce-server program/main.cc)
target_link_libraries(vecreduce-server PRIVATE vecreduce_program)
