longleaf_library(longleaf_tokenizer
  SOURCES added_tokens.cc bpe.cc pattern.cc stop_matcher.cc stream_decoder.cc text_steps.cc
          tokenizer.cc tokenizer_file.cc unicode.cc
  DEPS longleaf_base PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::xxhash)
