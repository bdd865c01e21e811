# A user's project, which knows only the installed package.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)

find_package(ptc 0.1 REQUIRED)
add_executable(outside outside.cc)
target_link_libraries(outside PRIVATE ptc::client)
