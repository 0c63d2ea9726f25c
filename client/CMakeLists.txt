include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(GLOB client_sources CONFIGURE_DEPENDS cpp/*.cc)
add_library(vecreduce_client STATIC ${client_sources})
add_library(vecreduce::client ALIAS vecreduce_client)
target_compile_features(vecreduce_client PUBLIC cxx_std_20)
target_include_directories(vecreduce_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(vecreduce_client
  PUBLIC vecreduce_proto absl::status absl::statusor absl::time Threads::Threads
  PRIVATE absl::str_format absl::strings)

# The package: find_package(vecreduce) gives vecreduce::client and vecreduce::proto.
set_target_properties(vecreduce_client PROPERTIES EXPORT_NAME client)
set_target_properties(vecreduce_proto PROPERTIES EXPORT_NAME proto)
set_target_properties(vecreduce_messages PROPERTIES EXPORT_NAME messages)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/vecreduce)
write_basic_package_version_file(vecreduce-config-version.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS vecreduce_client vecreduce_messages vecreduce_proto
  EXPORT vecreduce-targets COMPONENT client)
install(EXPORT vecreduce-targets NAMESPACE vecreduce:: DESTINATION ${package_dir} COMPONENT client)
install(FILES cpp/vecreduce-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/vecreduce-config-version.cmake
  DESTINATION ${package_dir} COMPONENT client)
install(DIRECTORY cpp/vecreduce ${PROJECT_SOURCE_DIR}/proto/vecreduce
                  ${PROJECT_BINARY_DIR}/proto/vecreduce
  TYPE INCLUDE COMPONENT client FILES_MATCHING PATTERN *.h PATTERN *.proto)
