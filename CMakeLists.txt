cmake_minimum_required(VERSION 3.25)
project(longleaf VERSION 0.1.0 LANGUAGES C CXX)

option(LONGLEAF_TESTS "Build the tests and benchmarks" ON)
set(LONGLEAF_SANITIZE "" CACHE STRING "Sanitizers for every target, such as address,undefined")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(worker)
add_subdirectory(coordinator)
add_subdirectory(cli)
add_subdirectory(bench)
include(cmake/Install.cmake)

if(LONGLEAF_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
