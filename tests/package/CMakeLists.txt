# A user's project. run.sh copies it out of the checkout.
cmake_minimum_required(VERSION 3.25)
project(search LANGUAGES C CXX)

find_package(vecreduce 0.1 REQUIRED)
add_executable(search search.cc)
target_link_libraries(search PRIVATE vecreduce::client)
