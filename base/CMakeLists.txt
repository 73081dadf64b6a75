longleaf_library(longleaf_base
  SOURCES check.cc file.cc json.cc log.cc
  DEPS absl::status absl::statusor absl::strings absl::str_format absl::synchronization absl::time
       absl::flat_hash_map absl::flat_hash_set absl::cleanup nlohmann_json::nlohmann_json
       spdlog::spdlog Threads::Threads)
