# An object library, so that a binary can link it or the tests' emulated twin in any order.
add_library(longleaf_cuda OBJECT absent.cc)
target_link_libraries(longleaf_cuda PUBLIC longleaf_kernels)
