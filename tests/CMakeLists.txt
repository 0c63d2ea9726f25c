add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)  # halves the time to compile them
