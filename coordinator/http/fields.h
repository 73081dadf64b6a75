#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"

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

}  // namespace longleaf
