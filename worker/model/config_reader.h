#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "base/status.h"

namespace longleaf {

// Typed reads from a JSON object. A null counts as absent. The first fault is kept in `status` and
// a harmless value returned, so that callers can read everything and check once.
class ConfigReader {
 public:
  ConfigReader(const Json& object, absl::Status& status) : object_(object), status_(status) {}

  const Json* Find(const char* key) const;
  bool IsNull(const char* key) const { return object_.contains(key) && Find(key) == nullptr; }

  // With no fallback, the key is required.
  int Count(const char* key, std::optional<int> fallback = {}, int most = 1 << 24) const;
  double Positive(const char* key, std::optional<double> fallback = {}) const;
  bool Flag(const char* key, bool fallback) const;
  std::string Text(const char* key, const std::string& fallback) const;
  // For a key of which only one value is supported. It may be absent.
  void Require(const char* key, const Json& value) const;

  template <class... Pieces>
  void Fail(const Pieces&... pieces) const {
    status_.Update(InvalidArgument(pieces...));
  }
  const Json& json() const { return object_; }
  // Empty if absent.
  ConfigReader Section(const char* key) const;
  ConfigReader Within(const Json& object) const { return {object, status_}; }

 private:
  const Json& object_;
  absl::Status& status_;
};

}  // namespace longleaf
