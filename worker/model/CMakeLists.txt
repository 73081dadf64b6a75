longleaf_library(longleaf_model
  SOURCES checkpoint.cc config_reader.cc families.cc fingerprint.cc key_balance.cc model.cc rope.cc
          safetensors.cc spec.cc weights.cc
  DEPS longleaf_kernels PkgConfig::xxhash)
