longleaf_library(longleaf_kernels SOURCES matrix.cc numbers.cc DEPS longleaf_base)

add_subdirectory(cpu)
add_subdirectory(cuda)
