#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "base/json.h"
#include "base/json_allowance.h"
#include "base/status.h"

namespace longleaf {

// A value in a request's JSON, with its path for errors. Null counts as absent. A value of the
// wrong type reads as empty and records an error, so a mapping checks once, at its end; the first
// error is kept. The JSON and the status outlive the field.
class Field {
 public:
  Field(const Json& root, absl::Status& error) : value_(&root), error_(&error) {}

  explicit operator bool() const { return !value_->is_null(); }
  const Json& json() const { return *value_; }

  // Of an object. Remembers the key, which must outlive the field, for Unread.
  Field operator[](std::string_view key);
  // The members that are not null and that operator[] has not been asked for, by key.
  std::vector<std::pair<std::string, Field>> Unread(size_t limit) const;
  // Takes these members as read: they cannot change the answer.
  void Ignore(std::initializer_list<std::string_view> keys);
  // `neutral` has, for features that we lack, the value that turns each off. Refuses any other
  // value in a member that is still unread. It must outlive the field.
  void AllowOnly(const Json& neutral);
  // A member that we do not know might change the answer elsewhere, or be a slip of the pen.
  void RefuseUnread() const;
  // Of an array.
  std::vector<Field> Items(size_t limit) const;

  bool Bool() const;
  int64_t Integer(int64_t least, int64_t most) const;
  int32_t Int() const;
  float Float() const;
  const std::string& Text() const;
  // The JSON text of an object.
  std::string ObjectText() const;
  std::vector<int32_t> Ids() const;

  void Refuse(std::string_view reason,
              absl::StatusCode code = absl::StatusCode::kInvalidArgument) const;

 private:
  Field Child(const Json& value, std::string path) const;
  bool Expect(bool matches, std::string_view what) const;

  const Json* value_;
  absl::Status* error_;
  std::string path_;
  std::vector<std::string_view> read_;
};

// Refuses a field that is absent.
Field Required(Field field);

// Lets `map` read an object, and refuses what it left unread.
template <class Map>
auto MapObject(const Json& json, Map map) -> absl::StatusOr<std::invoke_result_t<Map, Field&>> {
  if (!json.is_object()) return InvalidArgument("the body must be a JSON object");
  absl::Status error;
  Field body(json, error);
  auto result = map(body);
  body.RefuseUnread();
  RETURN_IF_ERROR(error);
  return result;
}

template <class Map>
auto MapBody(std::string_view text, Map map) -> decltype(MapObject(Json(), map)) {
  ASSIGN_OR_RETURN(Json json, JsonAllowance(text.size()).Parse(text));
  const absl::Cleanup clear = [&] { ClearInPlace(json); };
  return MapObject(json, map);
}

}  // namespace longleaf
