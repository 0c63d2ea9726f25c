file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS *.cc)
add_library(vecreduce_kernels STATIC ${cpu_sources})
target_include_directories(vecreduce_kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(vecreduce_kernels PUBLIC absl::function_ref Threads::Threads
  PRIVATE always_optimized hwy::hwy)

if(VECREDUCE_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS *.cu)
  target_sources(vecreduce_kernels PRIVATE ${cuda_sources})
  target_compile_definitions(vecreduce_kernels PUBLIC VECREDUCE_WITH_CUDA)
  target_link_libraries(vecreduce_kernels PUBLIC CUDA::cudart_static)
endif()

# These files leave their elementwise loops to the compiler. No kernel reads errno or the
# floating-point flags, and neither option changes a value.
set_source_files_properties(
  cluster/cpu/cluster.cc
  core/cpu/convert.cc
  group/cpu/segments.cc group/cpu/simd_tallies.cc group/cpu/table_rows.cc
  reduce/cpu/block.cc reduce/cpu/segmented.cc reduce/cpu/tiles.cc
  score/cpu/pairwise.cc score/cpu/scorer.cc
  search/cpu/quantize.cc search/cpu/scan.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math")

# Optimizing forces these files' loops inline, and with a sanitizer's checks in every copy they take
# longer to compile than all the rest of the server.
if(VECREDUCE_SANITIZER)
  set_source_files_properties(group/cpu/simd_tallies.cc reduce/cpu/columns.cc reduce/cpu/loops.cc
    PROPERTIES COMPILE_OPTIONS -O0)
endif()
