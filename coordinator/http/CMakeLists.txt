longleaf_library(longleaf_http_exchange SOURCES exchange.cc DEPS longleaf_base)

longleaf_library(longleaf_http_server
  SOURCES probe_routes.cc routing.cc server.cc
  DEPS longleaf_http_exchange Boost::headers OpenSSL::SSL PkgConfig::prometheus)

# Needs no coordinator, so that its tests and its fuzzer link little.
longleaf_library(longleaf_openai
  SOURCES fields.cc openai_request.cc openai_response.cc relay.cc
  DEPS longleaf_call longleaf_http_exchange)

longleaf_library(longleaf_openai_routes
  SOURCES openai_routes.cc
  DEPS longleaf_coordinator longleaf_openai longleaf_http_server absl::random_random)
