longleaf_library(longleaf_cpu_collective
  SOURCES cpu_collective.cc gloo_transport.cc shared_memory.cc
  DEPS longleaf_kernels ${GLOO_LIBRARY})
