// One schema's keywords. Each is taken as it is dealt with, so what is left was not enforced.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "base/json.h"
#include "coordinator/schema/schema.h"

namespace longleaf {

// What the parts of one schema share. The first error stands, and ends the work.
struct Verdict {
  Unenforced unenforced;
  absl::Status error;
};

class Keywords {
 public:
  // Leaves out annotations. `place` is a JSON pointer, for errors. The schema outlives this.
  Keywords(const Json& schema, std::string place, Verdict& verdict);

  const std::string& place() const { return place_; }
  bool empty() const { return left_.empty(); }
  bool Has(std::string_view name) const { return left_.contains(name); }
  bool Is(std::string_view name, const Json& value) const {
    return Has(name) && *left_.at(name) == value;
  }

  // Null if there is no such keyword, or if its value fails `fits`, which is refused.
  const Json* Take(std::string_view name, bool (Json::*fits)() const = nullptr);
  // A number that is not negative, such as minLength.
  std::optional<int64_t> TakeCount(std::string_view name);
  // All that are left, as a schema.
  Json TakeRest();

  // The caller goes on without the keyword, which is all that happens under Unenforced::kDrop.
  void Refuse(std::string_view name, std::string_view reason = "");
  void RefuseRest();

 private:
  std::map<std::string_view, const Json*> left_;
  const std::string place_;
  Verdict& verdict_;
};

}  // namespace longleaf
