longleaf_library(longleaf_hub
  SOURCES hub.cc hub_client.cc hub_download.cc
  DEPS longleaf_base CURL::libcurl OpenSSL::Crypto)
