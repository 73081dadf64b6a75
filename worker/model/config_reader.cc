#include "worker/model/config_reader.h"

namespace longleaf {

const Json* ConfigReader::Find(const char* key) const {
  const auto entry = object_.find(key);
  if (entry == object_.end() || entry->is_null()) return nullptr;
  findings_.read.insert(&*entry);
  return &*entry;
}

bool ConfigReader::IsUnread(const char* key) const {
  const auto entry = object_.find(key);
  return entry != object_.end() && !entry->is_null() && !findings_.read.contains(&*entry);
}

int ConfigReader::Count(const char* key, std::optional<int> fallback, int most) const {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && value->is_number()) {
    const auto number = value->get<double>();
    if (number >= 1 && number <= most && number == std::floor(number)) return value->get<int>();
  }
  Fail(key, " must be a whole number from 1 to ", most);
  return 1;
}

double ConfigReader::Positive(const char* key, std::optional<double> fallback) const {
  const Json* value = Find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value != nullptr && value->is_number() && *value > 0) return value->get<double>();
  Fail(key, " must be a number above 0");
  return 1;
}

bool ConfigReader::Flag(const char* key, bool fallback) const {
  const Json* value = Find(key);
  if (value != nullptr && value->is_boolean()) return value->get<bool>();
  if (value != nullptr) Fail(key, " must be true or false");
  return fallback;
}

std::string ConfigReader::Text(const char* key, const std::string& fallback) const {
  const Json* value = Find(key);
  if (value != nullptr && value->is_string()) return value->get<std::string>();
  if (value != nullptr) Fail(key, " must be a string");
  return fallback;
}

void ConfigReader::Require(const char* key, const Json& value) const {
  const Json* given = Find(key);
  if (given == nullptr || *given == value) return;
  Fail(key, " ", given->dump(-1, ' ', /*ensure_ascii=*/true), " is not supported, only ",
       value.dump());
}

ConfigReader ConfigReader::Section(const char* key) const {
  static const Json empty = Json::object();
  const Json* section = Find(key);
  if (section != nullptr && !section->is_object()) Fail(key, " must be an object");
  return Within(section != nullptr && section->is_object() ? *section : empty);
}

}  // namespace longleaf
