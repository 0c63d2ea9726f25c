foreach(library vecreduce_kernels vecreduce_engine vecreduce_service)
  target_compile_options(${library} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()

add_executable(request_fuzzer
  request_fuzzer.cc mutate_message.cc ../support/random_calls.cc ../support/tensors.cc)
target_link_libraries(request_fuzzer PRIVATE vecreduce_service GTest::gtest
  nlohmann_json::nlohmann_json)
add_executable(npy_fuzzer npy_fuzzer.cc)
target_link_libraries(npy_fuzzer PRIVATE vecreduce_engine)

# The mutators make their own first inputs, so there is no corpus to keep. Standard error is closed
# because protobuf logs every string that is not UTF-8; libFuzzer's own reports still get through.
foreach(fuzzer request_fuzzer npy_fuzzer)
  target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
  add_test(NAME ${fuzzer}
           COMMAND ${fuzzer} -close_fd_mask=2 -seed=1 -max_total_time=15 -max_len=8192 -timeout=20)
endforeach()
