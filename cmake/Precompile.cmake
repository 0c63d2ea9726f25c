# Half of a clean build goes to parsing the libraries' headers again for every source. This is off
# by default because ccache, clangd and other readers of compile_commands.json do better without.
if(NOT VECREDUCE_PRECOMPILE)
  return()
endif()

# Gives `target` precompiled/HEADER.h. Further targets, which must have the same flags, share it.
function(precompile header target)
  if(NOT TARGET ${target})
    return()
  endif()
  target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/precompiled/${header}.h)
  foreach(sharer IN LISTS ARGN)
    if(TARGET ${sharer})
      target_precompile_headers(${sharer} REUSE_FROM ${target})
    endif()
  endforeach()
endfunction()

precompile(base vecreduce_engine)
precompile(protobuf vecreduce_service bench-keys bench-store)
precompile(grpc vecreduce_server vecreduce_program null_server)
precompile(grpc vecreduce_client vecreduce-load vecreduce-demo)
precompile(gtest unit_test)
precompile(gtest threads_test)
precompile(gtest_protobuf vecreduce_test_support)
precompile(gtest_protobuf conformance_test process_test soak_test)
