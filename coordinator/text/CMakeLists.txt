longleaf_library(longleaf_tokenizer
  SOURCES added_tokens.cc bpe.cc pattern.cc stop_matcher.cc stream_decoder.cc text_steps.cc
          tokenizer.cc tokenizer_file.cc unicode.cc
  DEPS longleaf_base PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::xxhash)
longleaf_library(longleaf_chat
  SOURCES call_parser.cc chat_template.cc dropped_turns.cc gemma_arguments.cc harmony.cc reply.cc
          reply_parser.cc schema_view.cc tool_format.cc tool_turns.cc xml_arguments.cc
          jinja/builtins.cc jinja/evaluator.cc jinja/expression_parser.cc jinja/filters.cc
          jinja/lexer.cc jinja/methods.cc jinja/operators.cc jinja/parser.cc jinja/print.cc
          jinja/strings.cc jinja/template.cc jinja/value.cc
  DEPS longleaf_base PkgConfig::utf8proc PkgConfig::xxhash)
