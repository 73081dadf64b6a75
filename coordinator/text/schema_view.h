#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace longleaf {

// What a JSON Schema says about one value, seen through references and unions. It never fails: what
// is malformed says nothing. The schema outlives it.
class SchemaView {
 public:
  explicit SchemaView(const Json& root) : SchemaView(root, {&root}) {}
  // Of a value that fits any of these parts of `root`.
  SchemaView(const Json& root, std::vector<const Json*> schemas);

  SchemaView Property(const std::string& key) const;
  SchemaView Item(size_t index) const;

  // Takes a type's name, such as "string". A schema that names no type allows them all.
  bool Allows(std::string_view type) const;
  bool AllowsOnly(std::string_view type) const { return types_.size() == 1 && Allows(type); }
  // The keyword's value in each alternative that has it.
  std::vector<const Json*> Find(const char* keyword) const;
  // Those of `enum` and `const`.
  const std::vector<const Json*>& literals() const { return literals_; }

 private:
  void Add(const Json& alternative);
  void AddType(std::string_view type);

  const Json* root_;
  std::vector<const Json*> alternatives_;
  std::vector<const Json*> literals_;
  std::vector<std::string_view> types_;
};

}  // namespace longleaf
