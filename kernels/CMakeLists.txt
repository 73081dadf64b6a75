longleaf_library(longleaf_kernels SOURCES batch.cc matrix.cc numbers.cc weight_tensor.cc
  DEPS longleaf_base)
# Loading a model spends its time in these loops.
target_compile_options(longleaf_kernels PRIVATE -O3 -fno-trapping-math)

add_subdirectory(cpu)
add_subdirectory(cuda)
