# Decides whether the CUDA backend is built, and for which cards. Where it is not, `why_no_cuda` is
# the reason, which the server repeats when it starts.

set(oldest_toolkit 12.5)  # for cuda::ptx's bulk copies and cudaGetDriverEntryPointByVersion
set(oldest_card 75)       # for the search kernel's ldmatrix and mma.m16n8k8

# Sets `why_not`, or else `architectures`: those that were asked for, or this machine's cards.
function(check_cuda)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc ${CMAKE_CUDA_COMPILER})
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")
  else()
    find_program(nvcc nvcc PATHS ENV CUDA_PATH PATH_SUFFIXES bin NO_CACHE)
  endif()
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(why_not "nvcc was not found. Install CUDA Toolkit ${oldest_toolkit} or later")
    return(PROPAGATE why_not)
  endif()
  set(toolkit ${CMAKE_MATCH_1})
  if(toolkit VERSION_LESS oldest_toolkit)
    string(CONCAT why_not "${nvcc} is from CUDA Toolkit ${toolkit}, and ${oldest_toolkit} or later "
      "is needed. Put a later nvcc first on the PATH")
    return(PROPAGATE why_not)
  endif()

  set(wanted "${CMAKE_CUDA_ARCHITECTURES}")
  if(NOT wanted)
    set(wanted "$ENV{CUDAARCHS}")
  endif()
  set(detected OFF)
  if(NOT wanted OR wanted STREQUAL "native")
    set(detected ON)
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" wanted "${cards}")
    if(failed OR NOT wanted)
      set(wanted 9.0)
    endif()
    list(REMOVE_DUPLICATES wanted)
    list(TRANSFORM wanted REPLACE "(.+)\\.(.)" "\\1\\2-real")
    list(TRANSFORM wanted REPLACE "^90-" "90a-")
  endif()

  execute_process(COMMAND ${nvcc} --list-gpu-arch OUTPUT_VARIABLE known)
  set(architectures "")
  foreach(architecture IN LISTS wanted)
    string(REGEX MATCH "^[0-9]+" card "${architecture}")
    string(REGEX REPLACE "([0-9])$" ".\\1" capability "${card}")
    if(card LESS oldest_card)
      set(why_not "compute capability ${capability} is too old, and 7.5 (a T4) or later is needed")
    elseif(card AND NOT known MATCHES "compute_${card}\n")
      set(why_not "compute capability ${capability} needs a later CUDA Toolkit than ${toolkit}")
    else()
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
  # One good card among this machine's is enough.
  if(why_not AND NOT (detected AND architectures))
    return(PROPAGATE why_not)
  endif()

  # Each toolkit also has its own range of host compilers and C libraries.
  set(host "${CMAKE_CUDA_HOST_COMPILER}")
  if(NOT host)
    set(host "$ENV{CUDAHOSTCXX}")
  endif()
  list(TRANSFORM host PREPEND -ccbin=)
  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  execute_process(
    COMMAND ${nvcc} ${host} ${flags} -std=c++20 -ptx -x cu /dev/null -o CMakeFiles/empty.ptx
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE failed ERROR_VARIABLE errors)
  if(failed)
    string(REGEX MATCH "(error|fatal)[^\n]*" error "${errors}")
    set(why_not "nvcc ${toolkit} cannot use this host compiler (${error}). Name one in CUDAHOSTCXX")
    return(PROPAGATE why_not)
  endif()
  return(PROPAGATE architectures)
endfunction()

# Left unset, VECREDUCE_CUDA is decided anew each time that CMake runs.
set(why_not "")
if(NOT VECREDUCE_SERVER OR (DEFINED VECREDUCE_CUDA AND NOT VECREDUCE_CUDA))
  set(why_not "VECREDUCE_CUDA is off")
else()
  check_cuda()
  if(why_not AND VECREDUCE_CUDA)
    message(FATAL_ERROR "VECREDUCE_CUDA is on, but ${why_not}.")
  elseif(why_not)
    message(NOTICE "Only the CPU backend is built: ${why_not}.")
  endif()
endif()
string(REGEX REPLACE "[^-A-Za-z0-9 _.,:/()!+]" "" why_no_cuda "${why_not}")  # for a C string
string(COMPARE EQUAL "${why_not}" "" VECREDUCE_CUDA)

if(VECREDUCE_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "Cards to compile kernels for" FORCE)
  enable_language(CUDA)
  # CMake 3.25 does not know that nvcc speaks C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  # CMake 3.25.1 fails on a toolkit without nvToolsExt, unless the project predates 3.25.
  set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)
  find_package(CUDAToolkit REQUIRED)
  # CI cannot run the kernels. They still pass through every stage of nvcc, but in haste.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13.0)
    string(APPEND CMAKE_CUDA_FLAGS_CHECK " --Ofast-compile=max")
  endif()
endif()
