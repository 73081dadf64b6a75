// Finds a model's files: in a folder, or on the Hugging Face hub through its standard cache.
#pragma once

#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"

namespace longleaf {

// Each includes the one before.
enum class ModelFiles {
  kConfigOnly,  // config.json
  kText,        // The generation config, the tokenizer and the chat template.
  kAll,         // The safetensors weights.
};

// Returns the folder that holds `files`. `model` is a folder, which is returned as it is, or a
// repository id such as "owner/name" or "owner/name@revision". Downloads only what the cache lacks,
// with progress on standard error, and resumes where an earlier call was cut off. Any number of
// threads and processes may call. Errors are one line with the cause and the cure.
//
// Reads HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME, HF_TOKEN, HF_TOKEN_PATH, HF_ENDPOINT,
// HF_HUB_OFFLINE, HF_HUB_DOWNLOAD_TIMEOUT, SSL_CERT_FILE and CURL_CA_BUNDLE.
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model, ModelFiles files);

}  // namespace longleaf
