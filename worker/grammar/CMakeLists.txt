longleaf_library(longleaf_grammar
  SOURCES compiler.cc grammar_cache.cc matcher.cc trial.cc
  DEPS longleaf_kernels xgrammar)
