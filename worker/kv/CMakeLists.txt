longleaf_library(longleaf_kv
  SOURCES page_pool.cc page_store.cc prefix_index.cc rank_tables.cc
  DEPS longleaf_kernels PkgConfig::xxhash)
