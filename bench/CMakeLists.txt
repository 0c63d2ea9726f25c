add_subdirectory(kernels)
add_subdirectory(cpu)
add_subdirectory(serving)
add_subdirectory(keys)
