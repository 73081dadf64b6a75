#include "coordinator/schema/keywords.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "coordinator/schema/pattern.h"

namespace longleaf {
namespace {

// These ask nothing of a value. Definitions count only through a $ref.
bool IsAnnotation(std::string_view name) {
  constexpr std::string_view kAnnotations[] = {
      "$anchor",         "$comment",         "$defs",        "$id",
      "$schema",         "default",          "definitions",  "deprecated",
      "description",     "discriminator",    "example",      "examples",
      "nullable",        "readOnly",         "title",        "writeOnly",
      "contentEncoding", "contentMediaType", "contentSchema"};
  return name.starts_with("x-") || std::ranges::count(kAnnotations, name) > 0;
}

}  // namespace

Keywords::Keywords(const Json& schema, std::string place, Verdict& verdict)
    : place_(std::move(place)), verdict_(verdict) {
  if (schema.is_object()) {
    for (const auto& [name, value] : schema.get_ref<const Json::object_t&>()) {
      if (!IsAnnotation(name)) left_[name] = &value;
    }
  } else if (schema != true) {
    Refuse(schema.is_boolean() ? "false" : schema.type_name(), "a schema is an object, or true");
  }
}

const Json* Keywords::Take(std::string_view name, bool (Json::*fits)() const) {
  const auto entry = left_.extract(name);
  if (!entry) return nullptr;
  if (fits == nullptr || (entry.mapped()->*fits)()) return entry.mapped();
  Refuse(name, Cat("its value cannot be of type ", entry.mapped()->type_name()));
  return nullptr;
}

std::optional<int64_t> Keywords::TakeCount(std::string_view name) {
  const Json* value = Take(name, &Json::is_number);
  if (value == nullptr) return std::nullopt;
  const auto count = value->get<double>();
  if (count >= 0 && count == std::floor(count)) return std::min<double>(count, Count::kAny);
  Refuse(name, "it must be a whole number, and not negative");
  return std::nullopt;
}

Json Keywords::TakeRest() {
  Json rest = Json::object();
  for (const auto& [name, value] : std::exchange(left_, {})) {
    rest.get_ref<Json::object_t&>().emplace_back(name, *value);
  }
  return rest;
}

void Keywords::Refuse(std::string_view name, std::string_view reason) {
  if (verdict_.unenforced == Unenforced::kDrop || !verdict_.error.ok()) return;
  verdict_.error = InvalidArgument("the schema's \"", name, "\" at ", place_, " cannot be enforced",
                                   reason.empty() ? "" : ": ", reason);
}

void Keywords::RefuseRest() {
  if (!left_.empty()) Refuse(left_.begin()->first);
}

}  // namespace longleaf
