#pragma once

#include <optional>
#include <set>
#include <string>

#include "base/json.h"
#include "base/status.h"

namespace longleaf {

// Typed reads from a JSON object. A null counts as absent. The first fault is kept in the findings
// and a harmless value returned, so that callers can read everything and check once.
class ConfigReader {
 public:
  struct Findings {
    absl::Status status;
    std::set<const Json*> read;
  };

  ConfigReader(const Json& object, Findings& findings) : object_(object), findings_(findings) {}

  const Json* Find(const char* key) const;
  // Whether the key is there, and nothing has asked for it.
  bool IsUnread(const char* key) const;

  // With no fallback, the key is required.
  int Count(const char* key, std::optional<int> fallback = {}, int most = 1 << 24) const;
  double Positive(const char* key, std::optional<double> fallback = {}) const;
  bool Flag(const char* key, bool fallback) const;
  std::string Text(const char* key, const std::string& fallback) const;
  // For a key of which only one value is supported. It may be absent.
  void Require(const char* key, const Json& value) const;

  template <class... Pieces>
  void Fail(const Pieces&... pieces) const {
    findings_.status.Update(InvalidArgument(pieces...));
  }
  const Json& json() const { return object_; }
  // Empty if absent.
  ConfigReader Section(const char* key) const;
  ConfigReader Within(const Json& object) const { return {object, findings_}; }

 private:
  const Json& object_;
  Findings& findings_;
};

}  // namespace longleaf
