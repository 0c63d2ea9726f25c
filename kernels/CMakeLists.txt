file(GLOB cpu_sources CONFIGURE_DEPENDS *.cc cpu/*.cc)
add_library(vecreduce_kernels STATIC ${cpu_sources})
target_include_directories(vecreduce_kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(vecreduce_kernels PUBLIC absl::function_ref Threads::Threads PRIVATE hwy::hwy)

if(VECREDUCE_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cu)
  target_sources(vecreduce_kernels PRIVATE ${cuda_sources})
  target_compile_definitions(vecreduce_kernels PUBLIC VECREDUCE_WITH_CUDA)
  target_link_libraries(vecreduce_kernels PUBLIC CUDA::cudart_static)
endif()

# These files leave their elementwise loops to the compiler. No kernel reads errno or the
# floating-point flags, and neither option changes a value.
set_source_files_properties(
  cpu/cluster.cc cpu/convert.cc cpu/pairwise.cc cpu/scorer.cc cpu/search.cc
  cpu/segmented.cc cpu/segmented_block.cc cpu/segmented_folds.cc cpu/segmented_stage.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math")

# Optimizing forces these files' loops inline, and with a sanitizer's checks in every copy they take
# longer to compile than all the rest of the server.
if(VECREDUCE_SANITIZER)
  set_source_files_properties(cpu/segmented_columns.cc cpu/segmented_loops.cc
    PROPERTIES COMPILE_OPTIONS -O0)
endif()
