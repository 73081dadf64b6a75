#include "coordinator/http/fields.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "coordinator/call.h"

namespace longleaf {
namespace {

constexpr int32_t kMaxInt = std::numeric_limits<int32_t>::max();
constexpr size_t kMaxFields = 256;
constexpr size_t kShownKeyBytes = 64;

std::string MemberPath(const std::string& path, std::string_view key) {
  return Cat(path, path.empty() ? "" : ".", key.substr(0, kShownKeyBytes));
}

}  // namespace

Field Field::operator[](std::string_view key) {
  static const Json kAbsent;
  read_.push_back(key);
  const Json* member = &kAbsent;
  if (*this && Expect(value_->is_object(), "an object")) {
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return Child(*member, MemberPath(path_, key));
}

std::vector<std::pair<std::string, Field>> Field::Unread(size_t limit) const {
  std::vector<std::pair<std::string, Field>> members;
  if (!*this || !Expect(value_->is_object(), "an object")) return members;
  if (value_->size() > limit) Refuse(Cat("has ", value_->size(), " keys; the limit is ", limit));
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    if (!error_->ok()) break;
    if (value.is_null() || std::ranges::count(read_, key) > 0) continue;
    members.emplace_back(key, Child(value, MemberPath(path_, key)));
  }
  return members;
}

void Field::Ignore(std::initializer_list<std::string_view> keys) {
  read_.insert(read_.end(), keys);
}

void Field::AllowOnly(const Json& neutral) {
  for (const auto& [key, value] : neutral.get_ref<const Json::object_t&>()) {
    if (std::ranges::count(read_, key) > 0) continue;
    if (const Field member = (*this)[key]; member && member.json() != value) {
      member.Refuse(Cat("is not supported; leave it out or send ", value.dump()));
    }
  }
}

void Field::RefuseUnread() const {
  for (const auto& [key, member] : Unread(kMaxFields)) {
    member.Refuse("is not supported here; leave it out");
  }
}

std::vector<Field> Field::Items(size_t limit) const {
  std::vector<Field> items;
  if (!*this || !Expect(value_->is_array(), "an array")) return items;
  if (value_->size() > limit) Refuse(Cat("has ", value_->size(), " items; the limit is ", limit));
  for (size_t i = 0; i < value_->size() && error_->ok(); ++i) {
    items.push_back(Child((*value_)[i], Cat(path_, "[", i, "]")));
  }
  return items;
}

bool Field::Bool() const {
  return *this && Expect(value_->is_boolean(), "true or false") && value_->get<bool>();
}

int64_t Field::Integer(int64_t least, int64_t most) const {
  if (!*this || !Expect(value_->is_number(), "an integer")) return 0;
  // Some clients have only doubles, and write 5 as 5.0.
  const double number = value_->get<double>();
  if (number == std::floor(number) && number >= static_cast<double>(least) &&
      number <= static_cast<double>(most)) {
    return static_cast<int64_t>(number);
  }
  Refuse(Cat("must be an integer from ", least, " to ", most));
  return 0;
}

int32_t Field::Int() const { return static_cast<int32_t>(Integer(-kMaxInt, kMaxInt)); }

float Field::Float() const {
  if (!*this || !Expect(value_->is_number(), "a number")) return 0;
  if (std::abs(value_->get<double>()) <= std::numeric_limits<float>::max()) {
    return value_->get<float>();
  }
  Refuse("is out of range");
  return 0;
}

const std::string& Field::Text() const {
  static const std::string kEmpty;
  if (!*this || !Expect(value_->is_string(), "a string")) return kEmpty;
  return value_->get_ref<const std::string&>();
}

std::string Field::ObjectText() const {
  return *this && Expect(value_->is_object(), "an object") ? value_->dump() : "";
}

std::vector<int32_t> Field::Ids() const {
  std::vector<int32_t> ids;
  if (!*this || !Expect(value_->is_array(), "an array of token ids")) return ids;
  for (const Json& id : *value_) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > kMaxInt) {
      Refuse(Cat("item ", ids.size(), " is not a token id"));
      return {};
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

void Field::Refuse(std::string_view reason, absl::StatusCode code) const {
  if (!error_->ok()) return;
  *error_ = WithField(absl::Status(code, Cat(path_.empty() ? "the body " : "", reason)), path_);
}

Field Field::Child(const Json& value, std::string path) const {
  Field child(value, *error_);
  child.path_ = std::move(path);
  return child;
}

bool Field::Expect(bool matches, std::string_view what) const {
  if (!matches) Refuse(Cat("must be ", what, ", not a JSON ", value_->type_name()));
  return matches;
}

Field Required(Field field) {
  if (!field) field.Refuse("is required");
  return field;
}

}  // namespace longleaf
