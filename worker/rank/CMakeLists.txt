longleaf_library(longleaf_rank SOURCES link.cc DEPS longleaf_kernels)
