# In the build type Check, some targets compile the sources of each folder as one, because those
# instantiate the same templates. Without a sanitizer, the product's own sources stay apart, so that
# CI still finds a missing #include.
if(NOT CMAKE_BUILD_TYPE STREQUAL "Check")
  return()
endif()

function(merge_sources target)
  if(NOT TARGET ${target})
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()

foreach(target vecreduce_test_support unit_test threads_test conformance_test process_test)
  merge_sources(${target})
endforeach()
if(VECREDUCE_SANITIZER)
  merge_sources(vecreduce_engine)
  merge_sources(vecreduce_service)
endif()
