longleaf_library(longleaf_hub
  SOURCES hub.cc hub_client.cc hub_download.cc
  DEPS longleaf_base CURL::libcurl OpenSSL::Crypto)

longleaf_library(longleaf_command
  SOURCES command.cc config_file.cc signals.cc suggestions.cc terminal.cc values.cc
  DEPS longleaf_base CLI11::CLI11 PkgConfig::utf8proc)
set_source_files_properties(command.cc PROPERTIES COMPILE_DEFINITIONS LONGLEAF_VERSION="${PROJECT_VERSION}")

# Everything but the CUDA back end, so that the tests can link it with their emulated one.
longleaf_library(longleaf_cli
  SOURCES answer.cc bench.cc client.cc commands.cc context.cc load.cc network.cc node.cc
          node_flags.cc node_options.cc plan.cc preflight.cc prompt.cc run.cc serve.cc status.cc
  DEPS longleaf_command longleaf_channel longleaf_cpu longleaf_grpc_longleaf longleaf_grpc_server
       longleaf_hub longleaf_api_routes longleaf_tokenizer longleaf_worker_server)

add_executable(longleaf main.cc)
target_link_libraries(longleaf PRIVATE longleaf_cli longleaf_cuda)
set_target_properties(longleaf PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Nothing here is on a token's path, and optimising it doubles its time to compile.
target_compile_options(longleaf_command PRIVATE -Og)
target_compile_options(longleaf_cli PRIVATE -Og)
