#include "proto/protocol.h"

#include <xxhash.h>

#include <vector>

#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/status.h"

namespace longleaf {

absl::StatusOr<std::string> ConfigFingerprint(const std::filesystem::path& model) {
  ASSIGN_OR_RETURN(const Json config, ReadJsonFile(model / "config.json"));
  const std::string sorted = nlohmann::json(config).dump();
  return Cat(absl::Hex(XXH3_64bits(sorted.data(), sorted.size()), absl::kZeroPad16));
}

absl::Status CompareSettings(const std::map<std::string, std::string>& ours,
                             const std::map<std::string, std::string>& theirs) {
  std::map<std::string, std::pair<std::string, std::string>> both;
  for (const auto& [name, value] : ours) both[name] = {value, "unset"};
  for (const auto& [name, value] : theirs) {
    both.try_emplace(name, "unset", "").first->second.second = value;
  }
  std::vector<std::string> differences;
  for (const auto& [name, values] : both) {
    if (values.first == values.second) continue;
    differences.push_back(Cat(name, " is ", values.second, " instead of ", values.first));
  }
  if (differences.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrJoin(differences, "; "));
}

}  // namespace longleaf
